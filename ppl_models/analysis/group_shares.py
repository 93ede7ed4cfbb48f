"""A topic's share in groups of documents, with intervals over their independent units.

A unit is a document, or else all documents that have one value of a field. The variance has two
parts: the jackknife's over units, and what the passages' probabilities leave open.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csr_array

from ppl_models.analysis.reading import Texts
from ppl_models.data.fields import is_date, numbers_of
from ppl_models.errors import InputError


class Shares(NamedTuple):
    """Each document's share of each topic, [documents, k], with its variance and its unit."""

    mean: np.ndarray
    variance: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, texts: Texts, by_passage: np.ndarray, cluster: str | None) -> Self:
        variance = texts.weights.power(2) @ (by_passage * (1 - by_passage))
        return cls(texts.weights @ by_passage, variance, units_of(texts, cluster))

    def estimate(self, groups: list[np.ndarray], signs: list[int], among: int = 1) -> pd.DataFrame:
        """For each topic, the signed sum of these groups' shares, from `low` to `high`.

        Few units may show no spread by chance. So, after Agresti and Caffo (2000), each group gets
        two more: one with the lowest share that any unit has, and one with the highest.

        If they were chosen `among` many for being extreme, the intervals are Bonferroni's.
        """
        size, is_read = self.units.max() + 1, self.units >= 0
        known = self._totals(is_read) / self._sizes(is_read)
        extremes = np.stack([known.min(0), known.max(0)])
        estimate, centre, moves, variance, fewest = 0.0, 0.0, 0.0, 0.0, size
        for group, sign in zip(groups, signs, strict=True):
            totals, sizes = self._totals(group), self._sizes(group)
            units = np.count_nonzero(sizes)
            usual = group.sum() / units
            whole = group.sum() + 2 * usual
            middle = (totals.sum(0) + usual * extremes.sum(0)) / whole
            # How far the share moves when a unit is left out. It may be in both groups.
            moves = moves + sign * (totals - sizes * middle) / (whole - sizes)
            variance += ((usual * (extremes - middle) / (whole - usual)) ** 2).sum(0)
            variance += self.variance[group].sum(0) / group.sum() ** 2
            estimate += sign * totals.sum(0) / group.sum()
            centre, fewest = centre + sign * middle, min(fewest, units)
        error = np.sqrt(variance + np.square(moves).sum(0))
        half = stats.t.isf(0.025 / among, fewest + 1) * error
        low, high = np.minimum(centre - half, estimate), np.maximum(centre + half, estimate)
        least, most = sum(min(each, 0) for each in signs), sum(max(each, 0) for each in signs)
        return pd.DataFrame({"estimate": estimate, "low": low, "high": high}).clip(least, most)

    def _totals(self, group: np.ndarray) -> np.ndarray:
        """[units, k]"""
        places, shape = np.flatnonzero(group), (self.units.max() + 1, len(group))
        return csr_array((np.ones(len(places)), (self.units[places], places)), shape) @ self.mean

    def _sizes(self, group: np.ndarray) -> np.ndarray:
        return np.bincount(self.units[group], minlength=self.units.max() + 1)[:, None]


def units_of(texts: Texts, cluster: str | None) -> np.ndarray:
    """Each document's unit, from 0. One with no passage has -1."""
    if cluster is None:
        return np.where(texts.is_read, texts.is_read.cumsum() - 1, -1)
    labels = texts.labels(cluster)
    if len(missing := texts.rows[(labels == "") & texts.is_read]):
        raise InputError(
            f'Row {missing[0]} has no "{cluster}", so nothing tells which documents it depends on. '
            "Give every document a value, or leave such documents out."
        )
    if len({*labels} - {""}) < 2:
        raise InputError(f'cluster takes a field with 2 values or more, and "{cluster}" has one.')
    return pd.factorize(pd.Series(labels).where(texts.is_read))[0]


def shares_along(
    texts: Texts, by_passage: np.ndarray, along: str, bins: int, cluster: str | None
) -> pd.DataFrame:
    values, labels = texts.values(along), texts.labels(along)
    numbers = pd.Series(numbers_of(values, along))
    if len(others := labels[numbers.isna() & (labels != "")]):
        raise InputError(
            f'"{along}" has the value "{others[0]}", which is no number and no date such as '
            "2024-12-31. To compare its values, use contrast."
        )
    if numbers.nunique() < 2 or bins < 2:
        raise InputError(f'This takes 2 bins or more, and 2 values or more in "{along}".')
    # Equal values share a rank, and so a range.
    ranges = numbers if numbers.nunique() <= bins else np.ceil(numbers.rank(pct=True) * bins)
    shares, rows = Shares.of(texts, by_passage, cluster), []
    for _, own in numbers.groupby(ranges):
        found = shares.estimate([numbers.index.isin(own.index)], [1])
        about = pd.DataFrame({"at": own.mean(), "documents": len(own), "topic": found.index})
        rows.append(about.join(found.rename(columns={"estimate": "share"})))
    table = pd.concat(rows, ignore_index=True)
    if any(map(is_date, values)):
        table["at"] = pd.to_datetime(table["at"].round(), unit="s")
    return table
