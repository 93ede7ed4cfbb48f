"""All that it takes to give a passage its topics, and how that is fitted to a corpus."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from pyro.distributions import MixtureSameFamily, MultivariateNormal
from torch import nn

from ppl_models.analysis.mixture import Mixture, Scale
from ppl_models.analysis.reading import Texts
from ppl_models.analysis.stability import choose_k, fit_mixture, stability
from ppl_models.errors import InputError
from ppl_models.run.clusters import clusters_by_piece, mixture_prior
from ppl_models.run.run import Run
from ppl_models.run.storage import DescribedNetwork


@dataclass(frozen=True, eq=False)
class TopicModel:
    """The part of `Topics` that does not depend on any corpus but the one it was fitted to.

    Attributes:
        run: The fingerprint of the run whose latents it takes.
        mixture: Fitted to a corpus, in the units of `scale`. None if the topics are the prior's.
        means, covariances: Of each topic's latents. The second may be one for all topics.
    """

    run: str
    seed: int
    stop_words: tuple[str, ...]
    scale: Scale
    mixture: Mixture | None
    means: np.ndarray
    covariances: np.ndarray

    def probabilities(self, texts: Texts) -> np.ndarray:
        """[passages, k]"""
        if not len(texts.passages):
            return np.zeros((0, len(self.means)))
        if self.mixture is not None:
            return self.mixture.probabilities(self.scale.readings(texts.mean, texts.variance))
        found = clusters_by_piece(texts.run.model, texts.run.guide, texts.kept, self.seed).double()
        return (found / found.sum(1, keepdim=True)).numpy()

    def component(self, topic: int) -> MultivariateNormal:
        covariance = self.covariances[topic % len(self.covariances)]
        return MultivariateNormal(torch.from_numpy(self.means[topic]), torch.from_numpy(covariance))

    def require_run(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise InputError(f"This takes a run, from ppl.load, and not a {type(run).__name__}.")
        if fingerprint(run) != self.run:
            raise InputError(
                "These topics belong to a different run, or to this one before it trained further. "
                "Its latents would give them another meaning. Load the run that they were found "
                "with, or find topics anew."
            )


class Fitted(NamedTuple):
    model: TopicModel
    by_passage: np.ndarray
    stability: np.ndarray
    held_out: dict[int, float]


def fit_topic_model(texts: Texts, k: int | None, seed: int) -> Fitted:
    mean, variance = texts.mean[texts.distinct], texts.variance[texts.distinct]
    scale, held_out = Scale.of(mean, variance), dict[int, float]()
    readings, size = scale.readings(mean, variance), len(mean)
    if k is not None and not (isinstance(k, int | np.integer) and 1 <= k <= size):
        raise InputError(
            f"k is a whole number from 1 to that of the different passages, {size:,}, not {k!r}."
        )
    prior = mixture_prior(texts.run.model, texts.kept, texts.site)
    if prior is not None and k in (None, prior.mixture_distribution.probs.shape[-1]):
        mixture, (means, covariances) = None, _components_of(prior)
        _, refits = fit_mixture(readings, min(len(means), size), seed)
    else:
        if k is None:
            k, held_out = choose_k(readings)  # with one seed, so that fits with others compare
        mixture, refits = fit_mixture(readings, k, seed)
        every = mixture.probabilities(scale.readings(texts.mean, texts.variance))
        order = np.argsort(-texts.weights.sum(0) @ every, kind="stable")
        mixture = Mixture(mixture.shares[order], mixture.means[order], mixture.covariance)
        means, unit = scale.centre + scale.unit * mixture.means, scale.unit
        covariances = (mixture.covariance + 1e-6 * np.eye(len(unit)))[None] * np.outer(unit, unit)
    model = TopicModel(
        fingerprint(texts.run), seed, texts.stop_words, scale, mixture, means, covariances
    )
    by_passage = model.probabilities(texts)
    labels = by_passage[texts.distinct].argmax(1)
    return Fitted(model, by_passage, stability(labels, refits, len(means)), held_out)


def _components_of(prior: MixtureSameFamily) -> tuple[np.ndarray, np.ndarray]:
    k, each = prior.mixture_distribution.probs.shape[-1], prior.component_distribution
    means, variances = (
        e.detach().reshape(k, -1).cpu().double().numpy() for e in (each.mean, each.variance)
    )
    return means, variances[:, None] * np.eye(means.shape[1])


def fingerprint(run: Run) -> str:
    """Of the weights that the latents depend on, whatever their names and device.

    The model's pretrained networks are left out, since they are large and only decode.
    """
    parts = (each for each in run.model.modules() if isinstance(each, DescribedNetwork))
    decoding = {weight for part in parts for weight in part.parameters()}
    networks = [each for each in (run.model, run.guide) if isinstance(each, nn.Module)]
    weights = {weight for each in networks for weight in each.parameters()} - decoding
    digests = {hashlib.sha256(w.detach().cpu().float().numpy().tobytes()).digest() for w in weights}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
