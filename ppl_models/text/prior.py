"""Plans for texts that are being generated, from the prior that the model's `forward` states.

A text's number of sentences is not known in advance. So `forward` runs again for each new sentence,
on empty documents, under a handler that keeps every latent that has been drawn and extends those
that have grown.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from pyro.distributions import Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent

from ppl_models.data.document import Document
from ppl_models.distributions.forms import by_sentence
from ppl_models.distributions.imitation import element_of
from ppl_models.distributions.support import REAL, support_of, true_support
from ppl_models.errors import InputError
from ppl_models.infer.conditioning import (
    conditioning_sites,
    observed_beside_the_text,
    states_another_text,
)
from ppl_models.infer.terms import TEXT
from ppl_models.infer.traces import Site, latents_of, run_sites, values_of
from ppl_models.seeding import derive_seed, seeded
from ppl_models.text.batch import MissingField
from ppl_models.text.likelihood import Tokens

# By site, a value for each text. That of a site with sentences may have any number of them.
GivenLatents = Mapping[str, Sequence[Tensor]]


class PlanSource(Protocol):
    def __call__(self, sentences: int) -> Tensor | None:
        """[texts, at least that many sentences, plan_dim]. Earlier plans never change."""

    def code(self) -> Tensor:
        """[texts, code_dim]"""


class PriorPlans:
    """The plans of these documents, which have a title and fields at most.

    Args:
        given: The latents that are fixed. The prior draws all others.
        shift: [texts, code_dim], which is added to the model's `code_site`.
        noise: A seed from which all texts share their random numbers, or None.
    """

    def __init__(
        self,
        model: Any,
        documents: Sequence[Document],
        given: GivenLatents,
        shift: Tensor | None,
        noise: int | None,
    ) -> None:
        self.model, self.documents, self.noise = model, documents, noise
        # To share random numbers, each text is drawn alone from the same seed.
        self.groups = (
            [slice(None)] if noise is None else [slice(at, at + 1) for at in range(len(documents))]
        )
        self.handlers = [
            _Growing(
                {name: values[rows] for name, values in given.items()},
                {} if shift is None else {model.code_site: shift[rows]},
            )
            for rows in self.groups
        ]
        self.sentences = 0
        self.plans: Tensor | None = None
        self(2 if model.decoder.has_markers else 1)  # so that a refusal comes before any text
        for name in {*given, *self.handlers[0].shifts} - self.handlers[0].values.keys():
            raise InputError(f'The forward of {type(model).__name__} has no latent site "{name}".')

    def __call__(self, sentences: int) -> Tensor | None:
        while self.sentences < sentences:
            self.sentences += 1
            parts = [self._run(*each) for each in zip(self.groups, self.handlers, strict=True)]
            if parts[0] is None:
                continue
            plans = torch.cat(parts)
            earlier = plans[:, : self.sentences - 1]
            if self.plans is not None and not torch.allclose(
                earlier, self.plans[:, : earlier.shape[1]], 1e-3, 1e-3
            ):
                raise self._refusal(f'in "{TEXT}", a sentence\'s plan depends on later sentences')
            self.plans = plans
        return self.plans

    def code(self) -> Tensor:
        if self.model.code_site not in self.handlers[0].values:
            raise self._refusal(f'it samples no latent "{self.model.code_site}" to move')
        return torch.cat([each.values[self.model.code_site] for each in self.handlers])

    def _run(self, rows: slice, handler: "_Growing") -> Any:
        blanks = [
            blank_of(self.model, document, self.sentences) for document in self.documents[rows]
        ]
        seed = None if self.noise is None else derive_seed(self.noise, "sentence", self.sentences)
        try:
            with seeded(seed, self.model.device):
                sites = run_sites(handler(self.model), self.model.collate(blanks))
        except _CannotGrow as error:
            raise self._refusal(str(error)) from None
        for name in (name for name, site in sites.items() if isinstance(site["fn"], Unit)):
            raise self._refusal(
                f'its factor "{name}" reweights the prior, which then has no sampler'
            )
        likelihood = sites.get(TEXT, {}).get("fn")
        if type(likelihood) is not Tokens or likelihood.decoder is not self.model.decoder:
            raise self._refusal(
                f'its site "{TEXT}" is not scored by its own decoder, through likelihood()'
            )
        plans = likelihood.plans
        return None if plans is None else plans.expand(len(blanks), -1, -1)

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{type(self.model).__name__} cannot generate text: {cause}.")


def blank_of(model: Any, document: Document, sentences: int) -> Document:
    """A document that has no tokens, as this one must not, and yet has this many sentences."""
    tokenizer, breaks = model.decoder.tokenizer, np.zeros(sentences - 1, np.int32)
    blank, encoding = replace(document), tokenizer.encoding(document)
    blank.encodings[tokenizer.key] = encoding._replace(token_breaks=breaks, text_breaks=breaks)
    return blank


class _CannotGrow(Exception):
    """A site's distribution does not say how to draw one more sentence."""


class _Growing(Messenger):
    """Each latent keeps its value from the run before. One that has grown gets one more draw."""

    def __init__(self, given: GivenLatents, shifts: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.given, self.shifts = given, shifts
        self.values: dict[str, Tensor] = {}
        self.log_probs: dict[str, Tensor] = {}

    def _pyro_sample(self, site: Site) -> None:
        if site["is_observed"] or site_is_subsample(site):
            return
        name, distribution = site["name"], site["fn"]
        value = self.values.get(name)
        if value is None or value.shape != distribution.shape():
            value = distribution.sample() if value is None else _extended(name, distribution, value)
            for own, given in zip(value, self.given.get(name, ()), strict=False):
                known = (slice(min(len(own), len(given))),) if own.dim() else ()
                own[known] = given[known]
            if name in self.shifts:
                if (support := support_of(distribution, value)) != REAL:
                    raise _CannotGrow(f'a shift would move its "{name}" out of {support}')
                value = value + self.shifts[name]
            if name in self.given and not true_support(element_of(distribution)).check(value).all():
                support = support_of(distribution, value)
                raise _CannotGrow(f'the "{name}" that it is given lies outside {support}')
            self.log_probs[name] = distribution.log_prob(value)
        elif not torch.allclose(distribution.log_prob(value), self.log_probs[name], 1e-3, 1e-3):
            raise _CannotGrow(f'the prior of its "{name}" depends on the number of sentences')
        site["value"], site["done"] = value, True
        self.values[name] = value


def _extended(name: str, distribution: Any, old: Tensor) -> Tensor:
    """A draw whose first sentences are `old`."""
    earlier = tuple(map(slice, old.shape))
    value = old.new_zeros(distribution.shape())
    value[earlier] = old
    has_grown_in_a_plate = distribution.batch_shape != old.shape[: len(distribution.batch_shape)]
    if (each := by_sentence(distribution, value)) is not None:
        value = each.expand(value.shape[:-1]).sample()
    elif has_grown_in_a_plate or isinstance(distribution, Independent):
        value = distribution.sample()
    else:
        raise _CannotGrow(
            f'its "{name}" draws all sentences together, from a {type(distribution).__name__}. '
            "Generation takes a Padded, a MarkovChain, a HiddenMarkovChain, or a distribution that "
            "is independent across sentences"
        )
    value[earlier] = old
    return value


@torch.no_grad()
def require_fields_above_latents(model: Any, blank: Document) -> None:
    """Fields that set only a label below the latents would not change what is generated."""
    sites = run_sites(model, batch := model.collate([blank]))
    if not (labels := observed_beside_the_text(sites)):
        return
    latents = values_of(latents_of(sites))
    with suppress(MissingField):  # then the model needs them in any case
        without = run_sites(model, model.collate([replace(blank, fields={})]), given=latents)
        if not (states_another_text(sites, without, latents) or conditioning_sites(model, batch)):
            raise InputError(
                f'{type(model).__name__} cannot generate text for given fields: its "{labels[0]}" '
                "depends on the latents, and they do not depend on it."
            )
