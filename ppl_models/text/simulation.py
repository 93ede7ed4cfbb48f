"""Documents from a model's own distribution, with the latents that made them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.document import Document
from ppl_models.errors import InputError
from ppl_models.infer.traces import latents_of, run_sites
from ppl_models.run.config import GenerationConfig
from ppl_models.text.batch import Batch, collate
from ppl_models.text.generation import generate_tokens
from ppl_models.text.prior import PriorPlans

_AT_ONCE = 16  # texts
_TRIES = 50  # for each, to draw one that ends within the decoder's context


def simulate(
    model: Any, documents: Sequence[Document]
) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
    """A new document under each one's title and fields.

    One that does not end is drawn again. That depends on its tokens alone, so the latents of those
    that are kept are still draws from their posteriors.
    """
    tokenizer = model.decoder.tokenizer
    untouched = GenerationConfig.parse({"top_k": 0, "max_length": tokenizer.context})
    blanks = [Document("", each.title or "", each.fields) for each in documents]
    failures = 0
    while blanks:
        prompt = tokenizer.prompt(blanks[0], model.conditional)
        is_alike = [np.array_equal(tokenizer.prompt(b, model.conditional), prompt) for b in blanks]
        group = [blanks[at] for at in np.flatnonzero(is_alike)[:_AT_ONCE]]
        plans, given = PriorPlans(model, group, {}, None, None), torch.tensor(prompt).long()
        texts = generate_tokens(model.decoder, len(group), plans, given.to(model.device), untouched)
        for row, (blank, tokens) in enumerate(zip(group, texts, strict=True)):
            failures = 0 if tokens[-1] == tokenizer.end else failures + 1
            if failures > _TRIES:
                raise InputError("This model's texts do not end within its decoder's context.")
            if not failures:
                blanks = [each for each in blanks if each is not blank]
                batch = _batch_of(model, blank, np.array(tokens[:-1], dtype=np.int32))
                shapes = latents_of(run_sites(model, batch))
                drawn = plans.handlers[0].values  # with as many sentences as the longest text has
                own = {k: tuple(map(slice, site["value"].shape)) for k, site in shapes.items()}
                yield batch, {name: drawn[name][row : row + 1][own[name]] for name in own}


def _batch_of(model: Any, blank: Document, tokens: np.ndarray) -> Batch:
    """Of these very tokens and markers, which tokenising their text again might not give."""
    tokenizer, is_marker = model.decoder.tokenizer, tokens == model.decoder.marker
    words, breaks = tokens[~is_marker], np.flatnonzero(is_marker) - np.arange(is_marker.sum())
    sentences = [tokenizer.decode(each.tolist()) for each in np.split(words, breaks)]
    document = replace(blank, text="".join(sentences))
    document.encodings[tokenizer.key] = tokenizer.encoding(blank)._replace(
        tokens=words, token_breaks=breaks, text_breaks=np.cumsum([*map(len, sentences)])[:-1]
    )
    marker = model.decoder.marker if model.decoder.has_markers else None
    return collate([document], tokenizer, marker, model.device)
