"""Are one site's ranks uniform? Only documents are independent, so every error is over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from scipy.stats import binom, norm

from ppl_models.analysis.sampling import Mean

Verdict = Literal["fine", "too narrow", "too wide", "biased"]

LEVEL = 0.05  # how often an exact guide may be faulted, at any of its sites
INTERVAL = 0.9
BINS = 10
_FLIPS_AT_ONCE = 500


@dataclass(frozen=True)
class Ranks:
    """Of the true values among the guide's draws, from 0 to 1.

    Attributes:
        values: [elements], of all documents.
        documents, dimensions: The number of each element's, from 0.
    """

    values: np.ndarray
    documents: np.ndarray
    dimensions: np.ndarray

    @classmethod
    def of(cls, documents: Sequence[np.ndarray]) -> "Ranks":
        """From a [steps, ...] array for each document, with NaN where an element is masked.

        The last axes, as far as all documents have them alike, hold the dimensions.
        """
        shapes = [each.shape[:0:-1] for each in documents]
        alike = [len({*sizes}) == 1 for sizes in zip(*shapes, strict=False)]
        width = math.prod(shapes[0][: [*alike, False].index(False)])
        values = np.concatenate([each.ravel() for each in documents])
        owners = np.repeat(range(len(documents)), [each.size for each in documents])
        (exists,) = np.nonzero(~np.isnan(values))
        return cls(
            values[exists], np.unique(owners[exists], return_inverse=True)[1], exists % width
        )

    def take(self, dimension: int) -> "Ranks":
        own = self.dimensions == dimension
        documents = np.unique(self.documents[own], return_inverse=True)[1]
        return Ranks(self.values[own], documents, self.dimensions[own])

    @property
    def count(self) -> int:
        """Of the documents that have the site."""
        return int(self.documents.max()) + 1

    @property
    def mean(self) -> Mean:
        return Mean.of(self._by_document(self.values))

    @property
    def coverage(self) -> Mean:
        """How often the guide's central `INTERVAL` holds the true value."""
        inside, size = abs(self.values - 0.5) < INTERVAL / 2, len(self.values)
        mean, share = Mean.of(self._by_document(inside)), (inside.sum() + 2) / (size + 4)
        # If all are inside, they show no spread. So the error is at least Agresti and Coull's.
        return Mean(mean.value, max(mean.se, math.sqrt(share * (1 - share) / (size + 4))))

    @cached_property
    def most_biased(self) -> int:
        """The dimension whose mean rank is the most errors from a half."""
        shifts = self._by_dimension(self.values - 0.5)
        return int(abs(_in_errors(shifts).sum(0)).argmax())

    def judged(self, sites: int, seed: int) -> tuple[Verdict, float]:
        """With a p-value that allows for being one of this many sites.

        A rank's distance from a half is itself uniform, so both tests are of a symmetric variable.
        """
        shifts = self._by_dimension(self.values - 0.5)
        distances = self._by_dimension(abs(self.values - 0.5) - 0.25)
        tests, random = 2 * sites, np.random.default_rng(seed % 2**63)
        flips = round(100 * tests / LEVEL)
        p_bias, p_width = (tests * _p_value(each, flips, random) for each in (shifts, distances))
        p_value = min(p_bias, p_width, 1.0)
        if p_value > LEVEL:
            return "fine", p_value
        bias, widths = self._divergences()
        if p_bias <= LEVEL and (p_width > LEVEL or bias > abs(widths).sum()):
            return "biased", p_value
        return "too narrow" if widths.sum() > 0 else "too wide", p_value

    def histogram(self) -> pd.DataFrame:
        """The `share` of the ranks in each bin. Uniform ones are between `low` and `high` in all
        bins at once, 95% of the time."""
        bins = np.minimum((self.values * BINS).astype(int), BINS - 1)
        shares = np.stack([self._by_document(bins == at) for at in range(BINS)], 1)
        # A bin that is low by chance also shows too little variance over documents. So it gets at
        # least that of the average bin, and that of independent ranks.
        single = (BINS - 1) / BINS**2
        measured = shares.var(0, ddof=1) if self.count > 1 else np.full(BINS, single)
        least = max(measured.mean(), single * np.mean(1 / np.bincount(self.documents)))
        variance = np.maximum(np.maximum(measured, measured[::-1]), least) / self.count
        worth = np.maximum(np.round(single / variance), self.count)  # in independent ranks
        low, high = binom.interval(1 - LEVEL / BINS, worth, 1 / BINS) / worth
        return pd.DataFrame({"share": shares.mean(0), "low": low, "high": high})

    def _divergences(self) -> tuple[float, pd.Series]:
        """What the biases add to a KL between Normals, and what each dimension's width adds.

        A bias also drives ranks to the ends, so a width is about its dimension's own mean. One
        that is too wide counts as negative.
        """
        scores = pd.Series(norm.ppf(self.values.clip(1e-6, 1 - 1e-6))).groupby(self.dimensions)
        sizes, variances = scores.size(), scores.var().clip(lower=1e-6)
        widths = np.sign(variances - 1) * (variances - 1 - np.log(variances))
        return (sizes * scores.mean() ** 2).sum() / 2, sizes * widths / 2

    def _by_document(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.documents, values) / np.bincount(self.documents)

    def _by_dimension(self, values: np.ndarray) -> np.ndarray:
        """[documents, dimensions]: means over the steps, and 0 where there is none."""
        width = int(self.dimensions.max()) + 1
        cells, size = self.documents * width + self.dimensions, self.count * width
        counts = np.bincount(cells, minlength=size).clip(min=1)
        return (np.bincount(cells, values, size) / counts).reshape(-1, width)


def _in_errors(values: np.ndarray) -> np.ndarray:
    """Scaled so that each column's sum is in standard errors, if its true mean is 0."""
    return values / np.linalg.norm(values, axis=0).clip(min=1e-12)


def _p_value(values: np.ndarray, flips: int, random: np.random.Generator) -> float:
    """That each column has a mean of 0. Whole rows change signs at random, so columns may depend.

    One test is of the columns' mean, for a fault that they share. The other is of each alone, for
    faults with opposite signs. Its fourth powers notice one large fault, and many small ones.
    """
    shared, each = _in_errors(values.mean(1, keepdims=True)), _in_errors(values)

    def statistics(signs: np.ndarray) -> np.ndarray:
        return np.stack([np.square(np.square(signs @ part)).sum(1) for part in (shared, each)], 1)

    found, rounds = statistics(np.ones((1, len(values)))), math.ceil(flips / _FLIPS_AT_ONCE)
    as_large = np.ones(2)
    for _ in range(rounds):
        signs = random.choice([-1.0, 1.0], (_FLIPS_AT_ONCE, len(values)))
        as_large += (statistics(signs) >= found * (1 - 1e-9)).sum(0)
    return 2 * float(as_large.min()) / (rounds * _FLIPS_AT_ONCE + 1)
