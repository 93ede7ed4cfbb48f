"""Generate from chosen latents: the prior's, like a text, between two, or along a direction."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ppl_models.data.corpus import Corpus, Texts, as_corpus
from ppl_models.data.document import Document, normalise
from ppl_models.errors import InputError, counted, warn
from ppl_models.hardware import pick_precision
from ppl_models.infer.mode import evaluating
from ppl_models.infer.precision import computing_in
from ppl_models.run.config import GenerationConfig
from ppl_models.run.run import Fields, Title
from ppl_models.run.storage import describe
from ppl_models.text.centres import centred_draws
from ppl_models.text.generation import UNCONSTRAINED, Constraints, generate_tokens
from ppl_models.text.prior import GivenLatents, require_fields_above_latents


@dataclass
class Steering:
    """`Run`'s methods of the same names, for a `TextModel`. Their arguments are described there."""

    model: Any
    guide: Any
    seed: int | None
    config: GenerationConfig

    def generate(
        self,
        n: int | None,
        title: Title,
        fields: Fields,
        like: Texts | None,
        keep: str,
        opening: str | None,
        shift: Tensor | None,
    ) -> list[str]:
        if keep not in ("all", "global"):
            raise InputError(f'keep is "all" or "global", not {keep!r}.')
        if like is None and keep != "all":
            raise InputError(
                "keep says what to take from the documents in like, and there are none."
            )
        if like is not None and n is not None:
            raise InputError("like gives one text for each of its documents, so it takes no n.")
        if like is not None:
            self._require_latents()
        if shift is not None:
            self._require_a_code()
        constraints = Constraints(opening=self._opening_tokens(opening))
        with self._drawing():
            if like is not None:
                sources = self._sources(like, title, fields)
            else:
                sources = self._blanks(1 if n is None else n, title, fields)
            if like is None and opening is not None and self.model.has_latents:
                sources = [replace(each, text=normalise(opening)) for each in sources]
            is_centred = like is not None and self.config.is_guarded
            given = self._posterior_draws(sources, is_centred) if sources[0].text else {}
            if keep == "global":
                self._require_code(given)
                given = dict([*given.items()][: [*given].index(self.model.code_site) + 1])
            if shift is not None:
                shift = self._latents("shift", shift, "1 or texts", self.model.code_dim)
                if len(shift) not in (1, len(sources)):
                    raise InputError(
                        f"shift is for {len(shift)} texts, and there are {len(sources)}."
                    )
                shift = shift.expand(len(sources), -1)
            return self._texts(sources, given, constraints, shift)

    def decode(self, z_t: Tensor | None, z: Any, title: Title, fields: Fields) -> list[str]:
        model, given = self._require_latents(), {}
        if model.step_site is None and (z_t is None or z is not None):
            raise InputError(f"{model.kind} has no sentence latents. Give its codes as z_t, alone.")
        if z_t is None and z is None:
            raise InputError("Give z_t, z or both. For the prior alone, use generate.")
        if z_t is not None:
            given[self._require_a_code().code_site] = list(
                self._latents("z_t", z_t, "texts", model.code_dim)
            )
        if z is not None:
            chains = [z] if isinstance(z, Tensor) and z.dim() == 2 else z  # one text's sentences
            given[model.step_site] = [
                self._latents("Each text's z", e, "sentences", model.step_dim) for e in chains
            ]
        first, *_, last = [*map(len, given.values())] * 2
        if first != last:
            raise InputError(f"z is for {last} texts, and z_t for {first}.")
        with self._drawing():
            return self._texts(self._blanks(first, title, fields), given, UNCONSTRAINED)

    def interpolate(self, start: Any, end: Any, n: int, title: Title, fields: Fields) -> list[str]:
        model = self._require_a_code()
        if n < 2:
            raise InputError(f"An interpolation has 2 texts or more, not {n}.")
        with self._drawing():
            own = next((each.fields for each in (start, end) if isinstance(each, Document)), {})
            blanks = [
                replace(each, fields={**own, **each.fields})
                for each in self._blanks(n, title, fields)
            ]
            drawn = model.completed_fields(blanks[0].fields)
            blanks = [replace(each, fields={**drawn, **each.fields}) for each in blanks]
            first, last = (
                model.plan_source(blanks[:1], {}, None, None).code()[0]
                if each is None
                else self._mean_code(self._sources([each], title, fields))
                for each in (start, end)
            )
            shares = torch.linspace(0, 1, n, device=first.device, dtype=first.dtype)[:, None]
            given = {model.code_site: list(torch.lerp(first, last, shares))}
            return self._texts(blanks, given, Constraints(noise=int(torch.randint(2**62, []))))

    def rewrite(self, text: Any, sentence: int, n: int, title: Title, fields: Fields) -> list[str]:
        model = self.model
        if model.step_site is None:
            raise InputError(f"A model of the kind {model.kind} has no latents for each sentence.")
        document, *more = self._sources([text], title, fields)
        if more:
            raise InputError(
                f"The text does not fit the decoder's {model.decoder.tokenizer.context:,} "
                "positions. "
                "Give the part of it that has the sentence."
            )
        encoding = model.decoder.tokenizer.encoding(document)
        parts = [document.text[a:b] for a, b in pairwise([0, *encoding.text_breaks, None])]
        if not -len(parts) <= sentence < len(parts):
            raise InputError(
                f"The text has {counted(len(parts), 'sentence')}, numbered from 0, and so no "
                f"sentence {sentence}."
            )
        _require_some(n)
        i = sentence % len(parts)
        # The sentences before it, each with its marker.
        opening = model.marked(document)[: [0, *encoding.token_breaks][i] + i].tolist()
        with self._drawing():
            given = {
                name: [
                    each[:i] if each.dim() > 1 and len(each) == len(parts) else each
                    for each in values
                ]
                for name, values in self._posterior_draws([document] * n).items()
            }
            new = self._texts([document] * n, given, Constraints(opening, one_sentence=True))
        before, old, after = "".join(parts[:i]), parts[i], "".join(parts[i + 1 :])
        return [(before + old.replace(old.strip(), one, 1) + after).strip() for one in new]

    def direction(self, start: Texts, end: Texts) -> Tensor:
        model = self._require_a_code()
        with self._drawing():
            first, last = (self._mean_code(model.keep(group)) for group in (start, end))
        return (last - first).cpu()

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        device, name = self.model.device, self.config.precision
        precision = pick_precision(
            "float32" if name == "auto" and device.type != "cpu" else name, device
        )
        with (
            torch.no_grad(),
            evaluating(self.model, self.guide, self.seed),
            computing_in(precision, self.model.decoder),
            torch.autocast(device.type, enabled=False),  # so that torch casts each weight only once
        ):
            yield

    def _require_latents(self) -> Any:
        if not self.model.has_latents:
            raise InputError(
                f"A model of the kind {self.model.kind} cannot relate texts to latents."
            )
        return self.model

    def _require_a_code(self) -> Any:
        if self._require_latents().code_site is None:
            raise InputError(
                f"This moves a latent of the whole document, and {type(self.model).__name__} shows "
                "none. If its forward reads a field, set its code_site and code_dim."
            )
        return self.model

    def _blanks(self, n: int, title: Title, fields: Fields) -> list[Document]:
        """`n` documents that have yet to get a text."""
        _require_some(n)
        if self.model.conditional and title is None:
            raise InputError("This model was trained with titles, so it needs one: pass --title.")
        blanks = self._labelled([Document("")] * n, title, fields)
        if fields and self.model.decoder.has_markers:
            whole = self.model.completed_fields(blanks[0].fields)
            require_fields_above_latents(self.model, replace(blanks[0], fields=whole))
        return blanks

    def _require_code(self, latents: Collection[str]) -> None:
        if self.model.code_site not in latents:
            raise InputError(
                f'This takes the latent site "{self.model.code_site}", and the forward of '
                f"{type(self.model).__name__} samples {', '.join(latents)}."
            )

    def _sources(self, texts: Any, title: Title, fields: Fields) -> list[Document]:
        """The documents as the model keeps them, under any `title` and `fields` that are given."""
        corpus = as_corpus(texts)
        labelled = Corpus._of(self._labelled(list(corpus), title, fields), corpus.skipped)
        return list(self.model.keep(labelled))

    def _labelled(self, documents: list[Document], title: Title, fields: Fields) -> list[Document]:
        if title is not None and not self.model.conditional:
            raise InputError("This model takes no title. Train one with --title-field that does.")
        n = len(documents)
        titles = [title] * n if title is None or isinstance(title, str) else list(title)
        each = [fields or {}] * n if fields is None or isinstance(fields, Mapping) else list(fields)
        for noun, values in (("title", titles), ("dict of field", each)):
            if len(values) != n:
                raise InputError(
                    f"There are {counted(len(values), noun)} for {counted(n, 'text')}."
                )
        if title is not None and not all(isinstance(one, str) for one in titles):
            raise InputError("Every title must be a string, if only an empty one.")
        if not all(isinstance(one, Mapping) for one in each):
            raise InputError(
                'fields is a dict, such as {"category": "cs.CL"}, or one for each text.'
            )
        unread = {name for one in each for name in one} - {*self.model.given_fields()}
        if unread and not describe(self.model, None)["model"]["custom"]:
            has = ", ".join(self.model.given_fields()) or "none: train with --covariate"
            raise InputError(f'The model has no covariate "{min(unread)}". It has {has}.')
        return [
            old
            if new is None and not more
            else replace(
                old,
                title=old.title if new is None else normalise(new),
                fields={**old.fields, **more},
            )
            for old, new, more in zip(documents, titles, each, strict=True)
        ]

    def _posterior_draws(
        self, documents: Sequence[Document], is_centred: bool = False
    ) -> dict[str, list[Tensor]]:
        """Each is drawn alone, so a guide need not know padding."""
        whole = (_with_fields(d, self.model.completed_fields(d.fields)) for d in documents)
        batches = [self.model.collate([each]) for each in whole]
        if is_centred and self.model.decoder.has_topic_head:
            draws = [*centred_draws(self.model, self.guide, batches)]
        else:
            draws = [self.model.posterior_draw(self.guide, batch) for batch in batches]
        shared = [name for name in draws[0] if all(name in each for each in draws)]
        return {name: [each[name][0] for each in draws] for name in shared}

    def _mean_code(self, documents: Sequence[Document]) -> Tensor:
        return self.model.posterior_codes(self.guide, Corpus._of(documents)).mean(0)

    def _latents(self, name: str, values: Tensor, rows: str, dim: int) -> Tensor:
        """A user's, as a [rows, dim] tensor on the model's device."""
        values = torch.atleast_2d(torch.as_tensor(values).to(next(self.model.decoder.parameters())))
        if values.shape[1:] != (dim,):
            raise InputError(f"{name} has shape [{rows}, {dim}], not {list(values.shape)}.")
        if not values.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity.")
        return values

    def _opening_tokens(self, opening: str | None) -> list[int]:
        if opening is None:
            return []
        if not isinstance(opening, str) or not opening.strip():
            raise InputError(f"An opening is a string with some text in it, not {opening!r}.")
        tokenizer, document = self.model.decoder.tokenizer, Document(normalise(opening))
        if tokenizer.overflows(document, titles=False):
            raise InputError(f"The opening fills the decoder's {tokenizer.context:,} positions.")
        return self.model.marked(document)[:-1].tolist()

    def _texts(
        self,
        documents: Sequence[Document],
        given: GivenLatents,
        constraints: Constraints,
        shift: Tensor | None = None,
    ) -> list[str]:
        """A new text under each document's title and fields, or only one sentence."""
        model, size = self.model, self.config.batch_size
        tokenizer, marker = model.decoder.tokenizer, model.decoder.marker
        blanks = [Document("", d.title or "", model.completed_fields(d.fields)) for d in documents]
        by_prompt = defaultdict(list)  # rows that are generated together need no padding
        for row, blank in enumerate(blanks):
            by_prompt[tuple(tokenizer.prompt(blank, model.conditional).tolist())].append(row)
        tokens: dict[int, list[int]] = {}
        for ids, alike in by_prompt.items():
            prompt = torch.tensor(ids, dtype=torch.long, device=model.device)
            for rows in (alike[at : at + size] for at in range(0, len(alike), size)):
                own = {name: [values[row] for row in rows] for name, values in given.items()}
                moves = None if shift is None else shift[rows]
                plans = model.plan_source(
                    [blanks[row] for row in rows], own, moves, constraints.noise
                )
                drawn = generate_tokens(
                    model.decoder, len(rows), plans, prompt, self.config, constraints
                )
                tokens.update(zip(rows, drawn, strict=True))
        ends = (tokenizer.end, marker) if constraints.one_sentence else (tokenizer.end,)
        if cut := [len(each) for each in tokens.values() if each[-1] not in ends]:
            warn(
                f"{len(cut)} of {counted(len(blanks), 'text')} had not ended at the limit of "
                f"{counted(max(cut), 'token')}."
            )
        opening = [] if constraints.one_sentence else list(constraints.opening)
        texts = (opening + tokens[row] for row in range(len(blanks)))
        return [tokenizer.decode([t for t in text if t != marker]).strip() for text in texts]


def _with_fields(document: Document, fields: Mapping[str, Any]) -> Document:
    return document if fields == document.fields else replace(document, fields=fields)


def _require_some(n: int) -> None:
    if n < 1:
        raise InputError(f"The number of texts must be 1 or more, not {n}.")
