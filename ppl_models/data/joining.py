"""Join pieces into the documents that they were cut from. Every result does so with `Sources`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from ppl_models.data.document import Document

WHOLE = -1  # in place of a source's digest, for a document that is no piece


@dataclass(frozen=True, eq=False)
class Sources:
    """Which source document each item of a corpus is, or is a piece of.

    Attributes:
        numbers: For each item, its source's number. Sources are numbered as they first appear.
        starts: For each item, where it starts in its source.
    """

    numbers: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, rows: ArrayLike, digests: ArrayLike, starts: ArrayLike) -> Self:
        """From each item's row, its source's digest or else `WHOLE`, and its start.

        Rows alone will not do, since two files both have a row 0. And an item that comes a second
        time belongs to a second copy of its document.
        """
        items = pd.DataFrame({"row": rows, "digest": digests, "start": starts})
        items["copy"] = items.groupby(["row", "digest", "start"]).cumcount()
        numbers = items.groupby(["row", "digest", "copy"], sort=False).ngroup()
        return cls(numbers.to_numpy(), items.start.to_numpy())

    @classmethod
    def unsplit(cls, size: int) -> Self:
        return cls(np.arange(size), np.zeros(size, dtype=int))

    @cached_property
    def count(self) -> int:
        return int(self.numbers.max(initial=-1)) + 1

    @property
    def has_pieces(self) -> bool:
        return self.count < len(self.numbers)

    @cached_property
    def order(self) -> np.ndarray:
        """The items' places, by source and then as they are read."""
        return np.lexsort((self.starts, self.numbers))

    @cached_property
    def places(self) -> list[np.ndarray]:
        """For each source, its items' places as they are read."""
        return np.split(self.order, np.bincount(self.numbers).cumsum())[:-1]

    @cached_property
    def first(self) -> np.ndarray:
        """For each source, the place of its first piece."""
        return self.order[np.searchsorted(self.numbers[self.order], np.arange(self.count))]

    def total(self, values: ArrayLike) -> np.ndarray:
        """[items, ...] to [sources, ...]"""
        return self._weighted(np.asarray(values), np.ones(len(self.numbers), dtype=int))

    def mean(self, values: ArrayLike, lengths: ArrayLike) -> np.ndarray:
        """[items, ...] to [sources, ...], where each piece counts by its length."""
        return self._weighted(np.asarray(values), self._shares(lengths))

    def variance(self, variances: ArrayLike, lengths: ArrayLike) -> np.ndarray:
        """Of that mean. A model reads each piece alone, so their latents are independent."""
        return self._weighted(np.asarray(variances), self._shares(lengths) ** 2)

    def table(self, pieces: pd.DataFrame, **rules: object) -> pd.DataFrame:
        """A row for each source, from a row for each item.

        A column of numbers is summed, and `row` or any other has its first piece's value. `rules`
        names the exceptions, each with an aggregation of pandas.
        """
        if not self.has_pieces:
            return pieces.copy()
        by_source = pieces.iloc[self.order].groupby(self.numbers[self.order])
        table = by_source.first()
        summed = [name for name in pieces.select_dtypes("number") if name not in ("row", *rules)]
        table[summed] = by_source[summed].agg(lambda own: own.sum(skipna=False))
        for name in rules.keys() & {*pieces}:
            table[name] = by_source[name].agg(rules[name])
        return table

    def documents(self, items: Iterable[Document]) -> list[Document]:
        """Each source, with the text of those of its pieces that are among the items."""
        items = list(items)
        return [_joined([items[at] for at in own]) for own in self.places]

    def _shares(self, lengths: ArrayLike) -> np.ndarray:
        weights = np.maximum(np.broadcast_to(lengths, self.numbers.shape), 1.0)
        return weights / np.bincount(self.numbers, weights)[self.numbers]

    def _weighted(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        size, inner = len(self.numbers), values.shape[1:]
        matrix = csr_array((weights, (self.numbers, np.arange(size))), (self.count, size))
        flat = values.reshape(size, np.prod(inner, dtype=int))
        return (matrix @ flat).reshape(self.count, *inner)


def joined_text(pieces: Sequence[Document], texts: Iterable[str]) -> str:
    """One text for each of a document's pieces, with the white space that lay between those."""
    gaps = ["", *(each.piece.gap if each.piece else " " for each in pieces[1:])]
    return "".join(gap + text for gap, text in zip(gaps, texts, strict=True))


def _joined(pieces: Sequence[Document]) -> Document:
    first = pieces[0]
    if len(pieces) == 1:
        return first  # with the tokens that it has
    text = joined_text(pieces, (each.text for each in pieces))
    if first.breaks is None:
        return replace(first, text=text)
    breaks, end = [], 0
    for each in pieces:
        start = text.index(each.text, end)
        end = start + len(each.text)
        breaks += [*(start + at for at in each.breaks or ()), end]
    return replace(first, text=text, breaks=tuple(breaks[:-1]))
