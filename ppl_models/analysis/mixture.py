"""A Gaussian mixture over latents that are known only by their posteriors (Bovy et al., 2011).

A posterior is the corpus's distribution of z times what one text says about it. That second factor
is a noisy reading of z. The mixture is fitted to those readings, each with its own noise, so a text
that says little has little weight, and its probabilities stay near the topics' shares.
"""

import warnings
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

_NEIGHBOURS, _ROUNDS = 15, 6  # of smoothing
_STEPS = 25  # of EM


class Readings(NamedTuple):
    """Each passage's x = z + noise, in units where that noise is N(0, I / precision)."""

    x: np.ndarray  # [passages, dimensions]
    precision: np.ndarray  # [passages, 1]
    unit: np.ndarray  # its size in the latent's own units

    def take(self, places: np.ndarray) -> "Readings":
        return self._replace(x=self.x[places], precision=self.precision[places])


class Scale(NamedTuple):
    """For each dimension of a corpus's latents. A latent is centre + unit * z."""

    centre: np.ndarray
    spread: np.ndarray  # the variance over the corpus
    typical: np.ndarray  # how much a typical text says: the ratio of signal to noise

    @classmethod
    def of(cls, mean: np.ndarray, variance: np.ndarray) -> Self:
        spread = mean.var(0) + variance.mean(0) + 1e-12
        typical = np.clip(spread / (variance.mean(0) + 1e-12) - 1, 1e-3, 1e3)
        return cls(mean.mean(0), spread, typical)

    @property
    def unit(self) -> np.ndarray:
        return np.sqrt(self.spread / self.typical)

    def readings(self, mean: np.ndarray, variance: np.ndarray) -> Readings:
        centre, spread, typical = self
        own = np.clip(spread / (variance + 1e-12) - 1, 0, 1e3)
        precision = (own.sum(1, keepdims=True) / typical.sum()).clip(min=1e-3)
        # The posterior mean has been shrunk towards the centre, which this undoes.
        shrunk = precision * typical / (1 + precision * typical)
        x = (mean - centre) / self.unit / np.maximum(shrunk, typical / (1 + typical) / 2)
        return Readings(x, precision, self.unit)


class Mixture(NamedTuple):
    """z ~ sum_k shares_k N(means_k, covariance). One full covariance serves all components."""

    shares: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    def log_joint(self, readings: Readings) -> np.ndarray:
        """log p(x, component), [passages, k], up to a constant."""
        x, means, weights, _ = self._turned(readings)
        shared = (np.log(weights) - weights * x * x).sum(1, keepdims=True) / 2
        return self._logits(x, means, weights) + shared

    def probabilities(self, readings: Readings) -> np.ndarray:
        return softmax(self.log_joint(readings), 1)

    def improved(self, readings: Readings) -> "Mixture":
        """One step of EM."""
        x, means, weights, axes = self._turned(readings)
        r = softmax(self._logits(x, means, weights), 1)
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

    def _logits(self, x: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(self.shares) + (weights * x) @ means.T - weights @ (means * means).T / 2

    def _turned(self, readings: Readings) -> tuple[np.ndarray, ...]:
        """On the covariance's own axes, where each document's precision is diagonal."""
        variances, axes = np.linalg.eigh(self.covariance)
        weights = 1 / (variances.clip(min=0) + 1 / readings.precision)
        return readings.x @ axes, self.means @ axes, weights, axes


def smoothed(readings: Readings, k: int) -> np.ndarray:
    """Each direction, averaged with its neighbours'. k-means then follows where they are dense."""
    if readings.x.shape[1] <= 8:  # in a few dimensions, length matters too
        return readings.x
    directions = normalize(readings.x * readings.unit * _signal(readings))
    count = max(1, min(_NEIGHBOURS, len(directions) // (4 * k)))
    nearest = NearestNeighbors(n_neighbors=count).fit(directions).kneighbors_graph(directions)
    for _ in range(_ROUNDS):
        directions = normalize(nearest @ directions)
    return directions


def _signal(readings: Readings) -> np.ndarray:
    """For each dimension, the share of the readings' variance that is not noise."""
    return (1 - 1 / np.maximum(readings.x.var(0), 1.001)).clip(min=0)


def clustered(points: np.ndarray, k: int, seed: int, starts: int = 4) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal points
        return KMeans(k, n_init=starts, random_state=seed % 2**32).fit_predict(points)


def fitted_from(readings: Readings, labels: np.ndarray, k: int) -> Mixture:
    """By EM, from a first component for each reading."""
    weights = np.eye(k)[labels] * readings.precision.clip(max=1)
    means = weights.T @ readings.x / (weights.sum(0)[:, None] + 1e-6)
    variances = np.maximum((readings.x - means[labels]).var(0) - 1, 0.1 * readings.x.var(0) + 1e-6)
    mixture = Mixture((weights.sum(0) + 0.1) / (weights.sum() + 0.1 * k), means, np.diag(variances))
    for _ in range(_STEPS):
        mixture = mixture.improved(readings)
    return mixture
