"""What the diagnostics share: a run's batches, with its guide's draws and the prior at those."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ppl_models.data.corpus import sources_of
from ppl_models.distributions.forms import by_sentence
from ppl_models.errors import InputError, counted
from ppl_models.infer.check.guide import require_valid
from ppl_models.infer.check.sites import takes_particles
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.families import stem_and_number
from ppl_models.infer.masks import mask_of
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.structure import Structure, sampled_latents, step_texts, structure_of
from ppl_models.infer.terms import Draw
from ppl_models.infer.traces import Site, as_float64, per_document
from ppl_models.protocol import kind_of, one_pass_of, optional_method, require_guide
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
    if reason := why_nothing_to_study(run, documents):
        raise InputError(reason)
    first = collated(model, documents[:1], device_of(model, guide))
    if (count := sources_of(documents).count) < least:
        raise InputError(f"This takes {counted(least, 'document')} or more, not {count}.")
    with evaluating(model, guide, 0):
        require_valid(model, guide, first)
    return documents


def in_one_pass(run: Run) -> Run:
    """The run with a guide that needs no decoder, for a tool that goes over a whole corpus."""
    quick = copy.copy(run)
    quick.guide = one_pass_of(run.guide)
    return quick


def why_no_posterior(run: Run, documents: Any) -> str | None:
    """In a sentence, or None if the run has one."""
    subject = f"A model of the kind {kind_of(run.model)}"
    if optional_method(run.model, "evaluate_otherwise"):
        return f"{subject} is not scored by a likelihood, so it has no posterior."
    structure = _structure(run, documents)
    if not (structure.names("latent") or structure.names("enumerated")):
        return f"{subject} has no latents."
    if run.guide is None and (latents := structure.names("latent")):
        return (
            f'The run has no guide for the latent "{latents[0]}". To the command, pass --guide '
            "FILE.py:Class. A stored run keeps no code, so give a custom guide to load too."
        )
    return None


def why_nothing_to_study(run: Run, documents: Any) -> str | None:
    """As `why_no_posterior`, for the tools that need a guide's latents for each document."""
    if reason := why_no_posterior(run, documents):
        return reason
    first = collated(run.model, documents[:1], device_of(run.model, run.guide))
    names = sampled_latents(run.model, run.guide, first)
    if not names:
        return "The model sums out all of its latents, so it has no guide's latents to study."
    if {*names} <= {*_structure(run, documents).names("latent", "corpus")}:
        return "The guide's latents all belong to the whole corpus, and this studies a document's."
    return None


def _structure(run: Run, documents: Any) -> Structure:
    with studying(run, 0), pyro.get_param_store().scope():
        return structure_of(run.model, collated(run.model, documents[:1], device_of(run.model)))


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


def numbered_log_probs(draws: list[Draw], sites: Sequence[str]) -> Tensor | None:
    """As `sentence_log_probs`, for a family's sites. A masked step is left out."""
    found, plate = [], draws[0].plate
    for name in sorted(sites, key=stem_and_number):
        if depends_on_enumeration(draws[0].model[name]):
            return None
        if mask_of(draws[0].guide[name]).any():
            sides = zip(*((draw.guide[name], draw.model[name]) for draw in draws), strict=True)
            found.append([_mean_log_prob(side, plate) for side in sides])
    return torch.tensor(found, dtype=torch.float64, device="cpu").reshape(-1, 2).T


def _mean_log_prob(sites: Sequence[Site], plate: Any) -> float:
    each = [per_document(site["log_prob"], site, plate) for site in sites]
    return float(as_float64(torch.stack(each)).mean())
