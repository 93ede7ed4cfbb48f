"""Writing from chosen latents: like a text, between two, after an opening, along a direction."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from ppl_models.data.corpus import Corpus, Texts, as_corpus
from ppl_models.data.document import Document, normalise
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import evaluating
from ppl_models.infer.traces import Guide
from ppl_models.models.text_model import Title
from ppl_models.nets.options import Sampling
from ppl_models.nets.writing import Script
from ppl_models.runs.abilities import (
    Generates,
    HasLatents,
    require,
    require_sentences,
)
from ppl_models.runs.codes import draw_latents, mean_codes

Keep = Literal["all", "global"]
Text = str | Document


@torch.no_grad()
def generate(
    model: Any,
    guide: Guide | None,
    n: int | None,
    title: Title,
    like: Texts | None,
    keep: Keep,
    opening: str | None,
    shift: Tensor | None,
    seed: int | None,
    options: Mapping[str, Any],
) -> list[str]:
    sampling = Sampling.parse(options)
    if keep not in ("all", "global"):
        raise InputError(f'keep is "all" or "global", not {keep!r}.')
    if like is None and keep != "all":
        raise InputError("keep says what to take from the documents in like, and there are none.")
    if like is not None and n is not None:
        raise InputError("like gives one text for each of its documents, so it takes no n.")
    n = 1 if n is None else n
    with evaluating(model, guide, seed):
        script = Script(opening=_opening_tokens(require(model, Generates), opening))
        if like is None and shift is None and not isinstance(model, HasLatents):
            return model.generate(n, title, sampling, script)
        require(model, HasLatents)
        if like is not None:
            sources = model.keep(_titled(like, title))
            title = [each.title or "" for each in sources] if model.conditional else title
            z_t, z = draw_latents(model, guide, sources)
        elif opening is not None:
            titles = model.blank_batch(n, title).titles
            z_t, z = draw_latents(model, guide, [Document(normalise(opening), t) for t in titles])
        else:
            z_t, z = model.draw_z_t(n, title), None
        if shift is not None:
            z_t = model.shifted(z_t, shift)
        return model.decode(z_t, z if keep == "all" else None, title, sampling, script)


@torch.no_grad()
def interpolate(
    model: Any,
    guide: Guide | None,
    ends: tuple[Text | None, Text | None],
    n: int,
    title: str | None,
    seed: int | None,
    options: Mapping[str, Any],
) -> list[str]:
    require(model, HasLatents)
    if n < 2:
        raise InputError(f"An interpolation has 2 texts or more, not {n}.")
    with evaluating(model, guide, seed):
        first, last = (
            model.draw_z_t(1, title)[0]
            if end is None
            else mean_codes(model, guide, _titled([end], title)).mean(0).to(model.device)
            for end in ends
        )
        z_t = torch.lerp(first, last, torch.linspace(0, 1, n, device=model.device)[:, None])
        script = Script(noise=int(torch.randint(2**62, [])))
        return model.decode(z_t, None, title, Sampling.parse(options), script)


@torch.no_grad()
def rewrite(
    model: Any,
    guide: Guide | None,
    text: Text,
    sentence: int,
    n: int,
    title: str | None,
    seed: int | None,
    options: Mapping[str, Any],
) -> list[str]:
    document, *more = require_sentences(model).keep(_titled([text], title))
    if more:
        raise InputError(
            f"The text does not fit the decoder's {model.decoder.tokenizer.context:,} positions. "
            "Give the part of it that has the sentence."
        )
    title = document.title if model.conditional else title
    model.blank_batch(n, title)
    encoding = model.decoder.tokenizer.encoding(document)
    parts = [document.text[a:b] for a, b in pairwise([0, *encoding.text_breaks, None])]
    if not -len(parts) <= sentence < len(parts):
        raise InputError(
            f"The text has {counted(len(parts), 'sentence')}, numbered from 0, and so no "
            f"sentence {sentence}."
        )
    i = sentence % len(parts)
    # The sentences before it, each with its marker.
    opening = model.marked(document)[: [0, *encoding.token_breaks][i] + i].tolist()
    with evaluating(model, guide, seed):
        z_t, z = draw_latents(model, guide, [document] * n)
        script = Script(opening, one_sentence=True)
        new = model.decode(z_t, [one[:i] for one in z], title, Sampling.parse(options), script)
    before, old, after = "".join(parts[:i]), parts[i], "".join(parts[i + 1 :])
    return [(before + old.replace(old.strip(), one, 1) + after).strip() for one in new]


def direction(model: Any, guide: Guide | None, start: Texts, end: Texts) -> Tensor:
    first, last = (mean_codes(model, guide, group).mean(0) for group in (start, end))
    return last - first


def _titled(texts: Any, title: Title) -> Corpus:
    """The documents, under `title` in place of their own if there is one."""
    corpus = as_corpus(texts)
    if title is None:
        return corpus
    titles = [title] * len(corpus) if isinstance(title, str) else list(title)
    titled = Corpus(corpus.texts, titles)
    return Corpus._of(
        (replace(old, title=new.title) for old, new in zip(corpus, titled, strict=True)),
        corpus.skipped,
    )


def _opening_tokens(model: Any, opening: str | None) -> list[int]:
    if opening is None:
        return []
    if not isinstance(opening, str) or not opening.strip():
        raise InputError(f"An opening is a string with some text in it, not {opening!r}.")
    tokenizer, document = model.decoder.tokenizer, Document(normalise(opening))
    if tokenizer.overflows(document, titles=False):
        raise InputError(f"The opening fills the decoder's {tokenizer.context:,} positions.")
    return model.marked(document)[:-1].tolist()
