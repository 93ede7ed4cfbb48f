"""What a corpus's counts and a document's own earlier tokens predict."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

DISCOUNT = 0.75
_EM_STEPS = 200


class KneserNey:
    """Interpolated trigrams. A row is a text's tokens and `end`, which also stands before it."""

    def __init__(self, rows: Sequence[np.ndarray], vocabulary: int, end: int) -> None:
        self.vocabulary, self.end = vocabulary, end
        # An n-gram is one number, whose digits in the base `vocabulary` are its tokens.
        grams, self.orders = np.concatenate([self._trigrams(row) for row in rows]), []
        for n in (3, 2, 1):
            grams, counts = np.unique(grams, return_counts=True)
            contexts, first, kinds = np.unique(
                grams // vocabulary, return_index=True, return_counts=True
            )
            self.orders.append((n, grams, counts, contexts, np.add.reduceat(counts, first), kinds))
            grams = grams % vocabulary ** (n - 1)  # a lower order counts the contexts that it ends

    def __call__(self, row: np.ndarray) -> np.ndarray:
        """Each token's probability."""
        trigrams, p = self._trigrams(row), np.full(len(row), 1 / self.vocabulary)
        for n, grams, counts, contexts, totals, kinds in reversed(self.orders):
            own = trigrams % self.vocabulary**n
            total, kind = (_look_up(contexts, of, own // self.vocabulary) for of in (totals, kinds))
            mass = np.maximum(_look_up(grams, counts, own) - DISCOUNT, 0) + DISCOUNT * kind * p
            p = np.where(total > 0, mass / np.maximum(total, 1), p)
        return p

    def _trigrams(self, row: np.ndarray) -> np.ndarray:
        padded = np.concatenate([[self.end] * 2, row]).astype(np.int64)
        return (padded[:-2] * self.vocabulary + padded[1:-1]) * self.vocabulary + padded[2:]


def _look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    at = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[at] == wanted, values[at], 0)


def caches(row: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """[2, tokens]: by the text's earlier tokens, and by its earlier bigrams, where it has any."""
    found, seen, after = np.stack([otherwise, otherwise]), Counter(), defaultdict(Counter)
    for at, (previous, token) in enumerate(pairwise([None, *row.tolist()])):
        for kind, counts in enumerate((seen, after[previous])):
            if counts:
                found[kind, at] = counts[token] / counts.total()
            counts[token] += 1
    return found


def components(ngrams: KneserNey, row: np.ndarray, lm: np.ndarray) -> np.ndarray:
    """[4, tokens]. `lm` is the decoder's probability of each token."""
    return np.vstack([lm, ngrams(row), caches(row, lm)])


def mixing_weights(probabilities: np.ndarray) -> np.ndarray:
    """By EM, from [components, tokens]."""
    weights = np.full(len(probabilities), 1 / len(probabilities))
    for _ in range(_EM_STEPS):
        weights = weights * (probabilities / (weights @ probabilities)).mean(1)
    return weights
