"""What the diagnostics share: a run's batches, with its guide's draws and the prior at those."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ppl_models.data.corpus import sources_of
from ppl_models.distributions.forms import by_sentence
from ppl_models.errors import InputError, counted
from ppl_models.infer.check.guide import require_valid
from ppl_models.infer.check.sites import takes_particles
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.structure import sampled_latents, step_texts, structure_of
from ppl_models.infer.terms import Draw
from ppl_models.infer.traces import as_float64
from ppl_models.protocol import kind_of, optional_method, require_guide
from ppl_models.run.documents import kept_by
from ppl_models.run.latents import draws_for, seeded_by
from ppl_models.run.run import Run
from ppl_models.seeding import sample_places


class Mean(NamedTuple):
    """Over documents, with its standard error."""

    value: float
    se: float

    @classmethod
    def of(cls, values: ArrayLike, sources: ArrayLike | None = None) -> "Mean":
        """Values that share a number in `sources` are of one document, and so are one draw.

        The error is the cluster-robust one. A single document leaves it infinite.
        """
        each = np.asarray(values, dtype=float)
        numbers = (
            np.arange(len(each)) if sources is None else np.unique(sources, return_inverse=True)[1]
        )
        residuals = np.bincount(numbers, each - each.mean())
        if (count := len(residuals)) < 2:
            return cls(float(each.mean()), math.inf)
        error = math.sqrt(count / (count - 1) * (residuals @ residuals)) / len(each)
        return cls(float(each.mean()), error)

    def __str__(self) -> str:
        digits = 1 if self.se >= 0.5 else 2
        return f"{self.value:z.{digits}f} ± {self.se:.{digits}f}"

    def exceeds(self, least: float) -> bool:
        return self.value > max(least, 2 * self.se)


def kept_documents(run: Run, texts: Any, least: int) -> Any:
    """Those that the model takes. A guide that would give wrong numbers is refused."""
    model, guide = run.model, run.guide
    documents = kept_by(model, texts)[:]
    first = collated(model, documents[:1], device_of(model, guide))
    if optional_method(model, "evaluate_otherwise") or not sampled_latents(model, guide, first):
        raise InputError(f"A model of the kind {kind_of(model)} has no guide's latents to study.")
    if (count := sources_of(documents).count) < least:
        raise InputError(f"This takes {counted(least, 'document')} or more, not {count}.")
    with evaluating(model, guide, 0):
        require_valid(model, guide, first)
    return documents


@contextmanager
def studying(run: Run, seed: int) -> Iterator[None]:
    with torch.no_grad(), evaluating(run.model, run.guide, seed):
        yield


def latent_draws(run: Run, documents: Any, count: int, seed: int) -> Iterator[list[Draw]]:
    """For each document, one `Draw` of up to `count` particles, or else that many of none.

    Until the next is asked for, random numbers come from the document's own stream.
    """
    model, guide, device = run.model, require_guide(run.guide), device_of(run.model, run.guide)
    first = collated(model, documents[:1], device)
    at_once, structure = takes_particles(model, guide, first), structure_of(model, first)
    for document in documents:
        with seeded_by(document, seed, device):
            batch = collated(model, [document], device)
            own = draws_for(len(step_texts(model, batch, structure)[0]), count)
            sizes: list[int | None] = [own] if at_once else [None] * own
            yield [Draw.of_latents(model, guide, batch, size) for size in sizes]


def some_of(documents: Any, most: int, seed: int) -> tuple[list[int], Any]:
    """A seeded sample of documents or pieces, with its places."""
    places = sample_places(len(documents), most, seed).tolist()
    return places, documents.take(places)[:]


def sentence_log_probs(draws: list[Draw], site: str) -> Tensor | None:
    """[2, sentences]: the mean log q and log p of each, or None if they have no term for each."""
    found = []
    for draw in draws:
        value = draw.guide[site]["value"]
        each = [by_sentence(sites[site]["fn"], value) for sites in (draw.guide, draw.model)]
        if None in each or depends_on_enumeration(draw.model[site]):
            return None
        terms = torch.stack([one.log_prob(value) for one in each if one is not None])
        found.append(as_float64(terms).reshape(2, -1, value.shape[-2]))
    return torch.cat(found, 1).mean(1)
