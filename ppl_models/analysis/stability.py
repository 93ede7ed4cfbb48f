"""Which topics recur when they are fitted again, and how many do."""

import math

import numpy as np
from scipy.special import logsumexp

from ppl_models.analysis.mixture import Mixture, Readings, clustered, fitted_from, smoothed
from ppl_models.seeding import derive_seed, sample_places

MOST_TOPICS = 50
_SIZES = (*range(2, 11), 12, 14, 17, 20, 25, 30, 40, MOST_TOPICS)
_LEAST_EACH = 10  # passages for a topic, when k is chosen
_FITTED, _REFITTED = 10_000, 3_000  # the most passages
_REFITS, _FOLDS = 8, 4
_RECURRING = 0.65  # a group that is split at random has halves of about 0.5


def fit_mixture(readings: Readings, k: int, seed: int) -> tuple[Mixture, list[np.ndarray]]:
    """The mixture that starts from what several refits agree on, and each refit's labels."""
    most, refits = min(_REFITTED, len(readings.x) * 3 // 4), []
    for own in (derive_seed(seed, at) for at in range(_REFITS)):
        some = readings.take(sample_places(len(readings.x), max(k, most), own))
        refit = fitted_from(some, clustered(smoothed(some, k), k, own), k)
        refits.append(refit.log_joint(readings).argmax(1))
    places = sample_places(len(readings.x), max(k, _FITTED), seed)
    votes = np.hstack([np.eye(k, dtype=np.float32)[labels[places]] for labels in refits])
    return fitted_from(readings.take(places), clustered(votes, k, seed, starts=10), k), refits


def stability(labels: np.ndarray, refits: list[np.ndarray], k: int) -> np.ndarray:
    """For each topic, the mean Jaccard index with its best match in a refit (Hennig, 2007)."""
    found = []
    for other in refits:
        both = np.bincount(labels * k + other, minlength=k * k).reshape(k, k)
        either = both.sum(0) + both.sum(1, keepdims=True) - both
        found.append((both / either.clip(min=1)).max(1))
    return np.mean(found, 0)


def choose_k(readings: Readings, seed: int = 0) -> tuple[int, dict[int, float]]:
    """The most topics that recur, or failing that those which come nearest to it.

    More topics must also make held-out passages likelier. It also gives that log-likelihood for
    each k, for one passage and minus that of two topics.
    """
    some = readings.take(sample_places(len(readings.x), _REFITTED, seed))
    if (size := len(some.x)) < 2 * _LEAST_EACH:
        return min(2, size), {}
    folds = np.random.default_rng(seed % 2**63).permutation(size) % _FOLDS
    parts = [some.take(folds != fold) for fold in range(_FOLDS)]
    starts = [smoothed(part, 2) for part in parts]
    scores, recurrence, chosen = dict[int, np.ndarray](), dict[int, float](), 2
    for k in (k for k in _SIZES if k * _LEAST_EACH <= size):
        joints = [
            fitted_from(part, clustered(start, k, seed), k).log_joint(some)
            for part, start in zip(parts, starts, strict=True)
        ]
        scores[k] = logsumexp(np.array(joints)[folds, np.arange(size)], 1)
        recurrence[k] = _recurrence([each.argmax(1) for each in joints], k)
        gain = scores[k] - scores[chosen]
        is_likelier = gain.mean() > gain.std() / size**0.5
        if is_likelier and recurrence[k] >= min(_RECURRING, recurrence[chosen]):
            chosen = k
    return chosen, {k: float((each - scores[2]).mean()) for k, each in scores.items()}


def _recurrence(fits: list[np.ndarray], k: int) -> float:
    """The mean stability of the least stable quarter of the topics. A tiny topic has none."""
    found = []
    for at, labels in enumerate(fits):
        is_large = np.bincount(labels, minlength=k) >= _LEAST_EACH / 2
        each = stability(labels, fits[:at] + fits[at + 1 :], k) * is_large
        found.append(np.sort(each)[: math.ceil(k / 4)])
    return float(np.mean(found))
