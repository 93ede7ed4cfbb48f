"""The whole words and phrases of a corpus, and those that mark a group of its texts."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain, count
from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy.sparse import csr_array, hstack

from ppl_models.analysis.words import content_words
from ppl_models.text.bleu import UNSPACED_CHARACTER

_LEAST_PMI, _LEAST_USES = 3.0, 3  # of a phrase: in bits, and in the corpus
_TELLING = 2.0  # times as common in a group as outside it, which a function word never is

Term = tuple[str, ...]
T = TypeVar("T", bound=Hashable)


def occurrences(documents: Sequence[Collection[T]]) -> tuple[csr_array, list[T]]:
    """From each document's terms: their counts as a sparse [documents, terms], and those terms."""
    numbers, terms = _numbered(chain.from_iterable(documents))
    owners = np.repeat(np.arange(len(documents)), [*map(len, documents)])
    return _matrix(owners, numbers, (len(documents), len(terms))), terms


def presence(documents: Sequence[Collection[T]]) -> tuple[csr_array, list[T]]:
    """The same with 1 for any count."""
    counts, terms = occurrences(documents)
    return counts.sign(), terms


class Vocabulary(NamedTuple):
    """Which texts have each content word, and each phrase of two or three of them."""

    matrix: csr_array  # [texts, terms]
    terms: list[Term]

    @classmethod
    def of(cls, texts: Sequence[str], stop_words: Collection[str] = ()) -> Self:
        # All texts end to end. Word 0 is a gap, which no phrase crosses.
        streams = [["", *words] for words in content_words(texts, stop_words)]
        stream, words = _numbered(chain.from_iterable(streams))
        owners = np.repeat(np.arange(len(texts)), [*map(len, streams)])
        matrices, terms = [], list[Term]()
        for size, (starts, keys) in enumerate(_terms_in(stream), 1):
            _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
            matrices.append(_matrix(owners[starts], numbers, (len(texts), len(first))))
            terms += [tuple(words[n] for n in stream[at : at + size]) for at in starts[first]]
        return cls(hstack(matrices, format="csr").sign(), terms)

    def marking(self, weights: np.ndarray, count: int) -> list[str]:
        """The terms that best tell these texts from the others: common here, and rare there.

        `weights` is each text's share in the group, from 0 to 1.
        """
        inside, everywhere = self.matrix.T @ weights, self.matrix.T @ np.ones(len(weights))
        here = inside / max(weights.sum(), 1e-9)
        there = (everywhere - inside + 1) / (len(weights) - weights.sum() + 2)
        scores = (here * np.log((here + 1e-12) / there)).clip(min=0)
        order = np.lexsort((-inside, -scores, here < _TELLING * there))
        return [joined(self.terms[at]) for at in self.distinct(order, inside, count)]

    def distinct(self, order: np.ndarray, uses: np.ndarray, count: int) -> list[int]:
        """The first terms in this order that add a word. One that mostly occurs in a longer phrase
        gives way to that phrase."""
        best = [at for at in order[: 10 * count].tolist() if uses[at] > 1e-3]
        chosen, shown = list[int](), set[str]()
        for at in best:
            own = self.terms[at]
            longer = (e for e in best if uses[e] > 0.6 * uses[at] and _is_in(own, self.terms[e]))
            at = max(longer, key=lambda each: len(self.terms[each]))
            stems = {e.removesuffix("s") for word in self.terms[at] for e in word.split("-")}
            if len(chosen) < count and 2 * len(stems - shown) >= len(stems):
                chosen.append(at)
                shown |= stems
        return chosen


def joined(term: Term) -> str:
    return ("" if all(map(UNSPACED_CHARACTER.match, term)) else " ").join(term)


def _terms_in(stream: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For words, pairs and triples: where each use starts, and a number that its like share.

    A pair occurs far more often than chance has it, and a triple is a chain of two such pairs.
    """
    words, uses = np.flatnonzero(stream), np.bincount(stream)
    starts = words[:-1][np.diff(words) == 1]
    first, second = stream[starts], stream[starts + 1]
    pairs, together = _with_counts(first * len(uses) + second)
    pmi = np.log2(together / uses[first] / uses[second] * len(words))
    is_bound = (together >= _LEAST_USES) & (pmi >= _LEAST_PMI)
    starts, pairs, together = starts[is_bound], pairs[is_bound], together[is_bound]

    chained = np.flatnonzero(np.diff(starts) == 1)
    triples, often = _with_counts(pairs[chained] * len(stream) + pairs[chained + 1])
    inside = np.bincount(np.r_[pairs[chained], pairs[chained + 1]], minlength=len(stream))
    # A pair that seldom stands alone, such as "supermassive black", is no phrase.
    is_whole, is_common = inside[pairs] < 0.8 * together, often >= _LEAST_USES
    return [
        (words, stream[words]),
        (starts[is_whole], pairs[is_whole]),
        (starts[chained[is_common]], triples[is_common]),
    ]


def _with_counts(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each key: a small number for its value, and how often that value occurs."""
    _, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return numbers, counts[numbers]


def _numbered(items: Iterable[T]) -> tuple[np.ndarray, list[T]]:
    numbers: defaultdict[T, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, items), np.int64), [*numbers]


def _matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows)), (rows, columns)), shape)


def _is_in(part: Term, whole: Term) -> bool:
    return any(whole[at : at + len(part)] == part for at in range(len(whole)))
