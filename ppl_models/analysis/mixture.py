"""A Gaussian mixture over latents that are known only by their posteriors (Bovy et al., 2011).

A posterior is the corpus's distribution of z times what one text says about it. That second factor
is a noisy reading of z. The mixture is fitted to those readings, each with its own noise, so a text
that says little has little weight, and its probabilities stay near the topics' shares.
"""

import warnings
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from ppl_models.seeding import sample_places

_FITTED, _CHOOSING = 10_000, 2_000  # the most documents to fit to, and to choose k by
_NEIGHBOURS = 10
_FOLDS, _PATIENCE = 3, 3
_SIZES = (*range(2, 11), 12, 14, 17, 20, 25, 30, 40, 50)
_LEAST_EACH = 10  # documents for a topic, when k is chosen


class Readings(NamedTuple):
    """Each document's x = z + noise, in units where that noise is N(0, I / precision)."""

    x: np.ndarray  # [documents, dimensions]
    precision: np.ndarray  # [documents, 1]
    centre: np.ndarray  # a latent is centre + unit * z
    unit: np.ndarray

    @classmethod
    def of(cls, mean: np.ndarray, variance: np.ndarray) -> Self:
        centre, spread = mean.mean(0), mean.var(0) + variance.mean(0) + 1e-12
        typical = np.clip(spread / (variance.mean(0) + 1e-12) - 1, 1e-3, 1e3)
        own = np.clip(spread / (variance + 1e-12) - 1, 0, 1e3)
        precision = (own.sum(1, keepdims=True) / typical.sum()).clip(min=1e-3)
        unit = np.sqrt(spread / typical)
        # The posterior mean has been shrunk towards the centre, which this undoes.
        shrunk = precision * typical / (1 + precision * typical)
        x = (mean - centre) / unit / np.maximum(shrunk, typical / (1 + typical) / 2)
        return cls(x, precision, centre, unit)

    def take(self, places: np.ndarray) -> "Readings":
        return self._replace(x=self.x[places], precision=self.precision[places])


class Mixture(NamedTuple):
    """z ~ sum_k shares_k N(means_k, covariance). One full covariance serves all components."""

    shares: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    def log_joint(self, readings: Readings) -> np.ndarray:
        """log p(x, component), [documents, k], up to a constant."""
        x, means, weights, _ = self._turned(readings)
        distances = (weights * x * x).sum(1, keepdims=True) - 2 * (weights * x) @ means.T
        distances += weights @ (means * means).T
        return np.log(self.shares) + (np.log(weights).sum(1, keepdims=True) - distances) / 2

    def probabilities(self, readings: Readings) -> np.ndarray:
        return softmax(self.log_joint(readings), 1)

    def improved(self, readings: Readings) -> "Mixture":
        """One step of EM."""
        r, (x, means, weights, axes) = self.probabilities(readings), self._turned(readings)
        means = (r.T @ (weights * x) + 1e-6 * means) / (r.T @ weights + 1e-6)
        # E[(z - mean)(z - mean)^T], with each document's spread over the means kept as diagonal.
        gain, expected = 1 - weights / readings.precision, r @ means
        offsets = gain * (x - expected)
        between = gain**2 * (r @ means**2 - expected**2)
        scatter = offsets.T @ offsets + np.diag((between + gain / readings.precision).sum(0))
        # A few documents' worth of its own diagonal, so that a small corpus does not overfit it.
        covariance = axes @ scatter @ axes.T
        size, prior = len(x), x.shape[1]
        covariance = (covariance + prior / size * np.diag(covariance.diagonal())) / (size + prior)
        return Mixture((r.sum(0) + 0.1) / (size + 0.1 * len(means)), means @ axes.T, covariance)

    def _turned(self, readings: Readings) -> tuple[np.ndarray, ...]:
        """On the covariance's own axes, where each document's precision is diagonal."""
        variances, axes = np.linalg.eigh(self.covariance)
        weights = 1 / (variances.clip(min=0) + 1 / readings.precision)
        return readings.x @ axes, self.means @ axes, weights, axes


def fit_mixture(readings: Readings, k: int, seed: int) -> Mixture:
    some = readings.take(sample_places(len(readings.x), _FITTED, seed))
    return _fitted(some, _smoothed(some, k), k, seed, starts=10, steps=30)


def choose_k(readings: Readings, seed: int) -> tuple[int, dict[int, float]]:
    """The fewest topics whose held-out log-likelihood is within a standard error of the best.

    It also gives that of each k that was tried, for one document and less that of two topics. The
    search stops once a few sizes in a row have gained nothing.
    """
    some = readings.take(sample_places(len(readings.x), _CHOOSING, seed))
    if (size := len(some.x)) < 2 * _LEAST_EACH:
        return 2, {}
    folds = np.random.default_rng(seed % 2**63).permutation(size) % _FOLDS
    parts = [(some.take(folds != f), some.take(folds == f)) for f in range(_FOLDS)]
    starts, scores = [_smoothed(fit, 2) for fit, _ in parts], dict[int, np.ndarray]()
    for k in (k for k in _SIZES if k * _LEAST_EACH <= size):
        held_out = (
            _fitted(fit, start, k, seed, starts=2, steps=12).log_joint(test)
            for (fit, test), start in zip(parts, starts, strict=True)
        )
        scores[k] = np.concatenate([logsumexp(each, 1) for each in held_out])
        if (best := max(scores, key=lambda each: scores[each].mean())) not in [*scores][
            -_PATIENCE:
        ]:
            break
    behind = {k: scores[best] - each for k, each in scores.items()}
    chosen = min(k for k, each in behind.items() if each.mean() <= each.std() / size**0.5)
    return chosen, {k: float((each - scores[2]).mean()) for k, each in scores.items()}


def _smoothed(readings: Readings, k: int) -> np.ndarray:
    """Each direction, averaged with its neighbours'. k-means then follows where they are dense."""
    directions = normalize(readings.x * readings.unit * _signal(readings))
    count = max(1, min(_NEIGHBOURS, len(directions) // (4 * k)))
    nearest = NearestNeighbors(n_neighbors=count).fit(directions).kneighbors(directions)[1]
    for _ in range(2):
        directions = normalize(directions[nearest].mean(1))
    return directions if readings.x.shape[1] > 8 else readings.x  # in a few, length matters too


def _signal(readings: Readings) -> np.ndarray:
    """For each dimension, the share of the readings' variance that is not noise."""
    return (1 - 1 / np.maximum(readings.x.var(0), 1.001)).clip(min=0)


def _fitted(
    readings: Readings, start: np.ndarray, k: int, seed: int, starts: int, steps: int
) -> Mixture:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # copies of a text
        labels = KMeans(k, n_init=starts, random_state=seed % 2**32).fit_predict(start)
    weights = np.eye(k)[labels] * readings.precision.clip(max=1)
    means = weights.T @ readings.x / (weights.sum(0)[:, None] + 1e-6)
    variances = np.maximum((readings.x - means[labels]).var(0) - 1, 0.1 * readings.x.var(0) + 1e-6)
    mixture = Mixture((weights.sum(0) + 0.1) / (weights.sum() + 0.1 * k), means, np.diag(variances))
    for _ in range(steps):
        mixture = mixture.improved(readings)
    return mixture
