"""The whole words and phrases of a corpus, and those that mark a group of its documents."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import regex
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ppl_models.text.bleu import UNSPACED_CHARACTER

_LETTERS = rf"(?:(?!{UNSPACED_CHARACTER.pattern})[\w--_])+"
_WORD = rf"{UNSPACED_CHARACTER.pattern}|{_LETTERS}(?:[-'\u2019]{_LETTERS})*"
# A word, or else a mark that parts words. A LaTeX command and a web address count as marks.
_PART = regex.compile(rf"\\\p{{L}}+|https?://\S+|({_WORD})|\S", regex.V1)
_MEANINGFUL = "amount bill call computer cry detail empty fill find fire interest move name system"
_STOP_WORDS = ENGLISH_STOP_WORDS - {*_MEANINGFUL.split()} | {"does", "did", "just", "et", "al"}
_LEAST_PMI, _LEAST_USES = 3.0, 3  # of a phrase: in bits, and in the corpus

Term = tuple[str, ...]


def words_of(text: str) -> list[str]:
    """In lower case, and parted at hyphens. In a script with no spaces, each character is one."""
    return [word for word in _PART.findall(text.lower().replace("-", " ")) if word]


def is_content(word: str) -> bool:
    stem = word.replace("\u2019", "'").partition("'")[0]
    is_negation = word.endswith(("n't", "n\u2019t"))
    is_whole = len(stem) > 1 or bool(UNSPACED_CHARACTER.match(word))
    return is_whole and not (is_negation or stem in _STOP_WORDS or word[0].isdigit())


def presence(documents: Sequence[Any]) -> tuple[Any, list[Any]]:
    """From each document's terms: a sparse [documents, terms] of 0 and 1, and those terms."""
    numbers: dict[Any, int] = {}
    rows = [{numbers.setdefault(term, len(numbers)): 1.0 for term in each} for each in documents]
    if not numbers:
        return np.zeros((len(documents), 0)), []
    return DictVectorizer().fit_transform(rows).tocsr(), list(numbers)


class Vocabulary(NamedTuple):
    """Which documents have each content word, and each phrase of two or three of them."""

    matrix: Any  # [documents, terms]
    terms: list[Term]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Vocabulary":
        runs = [[*_runs(text)] for text in texts]
        phrases = _phrases([run for each in runs for run in each])
        documents = [
            [
                run[at : at + size]
                for run in each
                for size in (1, 2, 3)
                for at in range(len(run) - size + 1)
                if size == 1 or run[at : at + size] in phrases
            ]
            for each in runs
        ]
        return cls(*presence(documents))

    def marking(self, weights: np.ndarray, count: int) -> list[str]:
        """The terms that best tell these documents from the others: common here, and rare there.

        `weights` is each document's share in the group, from 0 to 1.
        """
        inside, everywhere = self.matrix.T @ weights, self.matrix.T @ np.ones(len(weights))
        here = inside / max(weights.sum(), 1e-9)
        there = (everywhere - inside + 1) / (len(weights) - weights.sum() + 2)
        scores = here * np.log((here + 1e-12) / there)
        order = np.lexsort((-inside, -scores.clip(min=0)))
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


def _runs(text: str) -> Iterator[Term]:
    """Its stretches of content words, with no mark or other word between them."""
    for is_run, run in groupby(_PART.findall(text.lower()), lambda w: bool(w) and is_content(w)):
        if is_run:
            yield tuple(run)


def _phrases(runs: list[Term]) -> set[Term]:
    """Pairs that occur together far more often than chance has it, and chains of two such pairs."""
    from nltk.collocations import BigramAssocMeasures, BigramCollocationFinder  # it takes seconds

    finder = BigramCollocationFinder.from_documents(runs)
    finder.apply_freq_filter(_LEAST_USES)
    pairs = {*finder.above_score(BigramAssocMeasures.pmi, _LEAST_PMI)}
    triples = Counter(
        run[at : at + 3]
        for run in runs
        for at in range(len(run) - 2)
        if run[at : at + 2] in pairs and run[at + 1 : at + 3] in pairs
    )
    # A pair that seldom stands alone, such as "supermassive black", is no phrase.
    inside = Counter(pair for each in triples.elements() for pair in (each[:2], each[1:]))
    whole = {pair for pair in pairs if inside[pair] < 0.8 * finder.ngram_fd[pair]}
    return whole | {each for each, uses in triples.items() if uses >= _LEAST_USES}


def _is_in(part: Term, whole: Term) -> bool:
    return any(whole[at : at + len(part)] == part for at in range(len(whole)))
