"""BLEU and self-BLEU of generated texts, as Texygen defines them.

Each candidate gets NLTK's sentence BLEU against all references at once, with smoothing method 1.
An n-gram matches as often as it occurs in the one reference that has it most.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

import numpy as np
import regex

from ppl_models.data.corpus import Corpus, Texts, listed
from ppl_models.errors import InputError

_LONGEST = 4
_EPSILON = 0.1  # stands for no matches, in smoothing method 1
# In these scripts, which put no spaces between words, each character counts as a word.
_UNSPACED = "".join(
    rf"\p{{scx={name}}}" for name in ("Han", "Hira", "Kana", "Thai", "Laoo", "Khmr", "Mymr", "Tibt")
)
UNSPACED_LETTER = rf"[[{_UNSPACED}]&&\p{{L}}]"
UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED_LETTER}\p{{M}}*", regex.V1)
# Unlike that of `re`, this \w has the marks that some scripts need.
_WORD = regex.compile(rf"{UNSPACED_CHARACTER.pattern}|[\w--{UNSPACED_LETTER}]+|[^\w\s]", regex.V1)


def bleu(candidates: Texts, references: Texts) -> dict[str, float | None]:
    """Score generated texts by BLEU against real ones, and by self-BLEU against one another.

    Args:
        candidates: The generated texts. An empty one scores 0.
        references: The real ones.

    Returns:
        `bleu_2` to `bleu_4` and `self_bleu_2` to `self_bleu_4`: means over the candidates, from 0
        to 1. With one candidate, self-BLEU is None.

    Examples:
        >>> ppl.bleu(["a dog finds a map"], ["a dog finds a map"])["bleu_4"]
        1.0
    """
    ours, theirs = _strings(candidates, "candidates"), _strings(references, "references")
    ids = defaultdict[str, int](count().__next__)
    texts = [
        np.array([ids[word] for word in _WORD.findall(text)], dtype=int) for text in ours + theirs
    ]
    lengths, n = np.array([len(text) for text in texts]), len(ours)
    against_references, against_others = np.stack([*_matches(texts, lengths, n)], -1)
    scores = _scores(against_references, lengths[:n], _closest(lengths[:n], lengths[n:]))
    own: Sequence[float | None] = [None] * _LONGEST
    if n > 1:
        own = _scores(against_others, lengths[:n], _closest_other(lengths[:n]))
    return {
        f"{name}_{order}": by_order[order - 1]
        for name, by_order in (("bleu", scores), ("self_bleu", own))
        for order in range(2, _LONGEST + 1)
    }


def _strings(texts: Texts, name: str) -> list[str]:
    strings = texts.texts if isinstance(texts, Corpus) else listed(texts, name)
    if not strings or not all(isinstance(text, str) for text in strings):
        raise InputError(f"The {name} must be one or more strings.")
    return strings


def _matches(texts: list[np.ndarray], lengths: np.ndarray, n: int) -> Iterator[np.ndarray]:
    """For each order, [2, n]: the first n texts' matches in the rest, and in each other."""
    words, owners = np.concatenate(texts), np.repeat(np.arange(len(texts)), lengths)
    ends, vocabulary = np.cumsum(lengths), words.max(initial=0) + 1
    starts, grams = np.arange(len(words)), np.zeros_like(words)
    for order in range(_LONGEST):
        fits = starts + order < ends[owners[starts]]
        starts = starts[fits]
        kinds, grams = np.unique(
            grams[fits] * vocabulary + words[starts + order], return_inverse=True
        )
        # An n-gram that no candidate has does not matter, nor does any that begins with it.
        wanted = np.isin(grams, grams[owners[starts] < n])
        starts, grams = starts[wanted], grams[wanted]
        pairs, counts = np.unique(grams * len(texts) + owners[starts], return_counts=True)
        gram, owner = np.divmod(pairs, len(texts))
        in_references = _most(gram[owner >= n], counts[owner >= n], len(kinds))
        gram, counts, owner = (each[owner < n] for each in (gram, counts, owner))
        # The candidate that has an n-gram most often is limited by the next; the others are not.
        leads = counts == _most(gram, counts, len(kinds))[gram]
        leads &= np.bincount(gram[leads], minlength=len(kinds))[gram] == 1
        in_others = _most(gram[~leads], counts[~leads], len(kinds))
        limits = (in_references, in_others)
        yield np.stack([np.bincount(owner, np.minimum(counts, most[gram]), n) for most in limits])


def _most(keys: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    most = np.zeros(size, dtype=int)
    np.maximum.at(most, keys, values)
    return most


def _closest(lengths: Iterable[int], others: np.ndarray) -> np.ndarray:
    """Of two that are as near, the shorter."""
    distinct = np.unique(others)
    return np.array([distinct[np.abs(distinct - length).argmin()] for length in lengths])


def _closest_other(lengths: np.ndarray) -> np.ndarray:
    distinct, places, counts = np.unique(lengths, return_inverse=True, return_counts=True)
    nearest = [
        length if shared else _closest([length], distinct[distinct != length])[0]
        for length, shared in zip(distinct, counts > 1, strict=True)
    ]
    return np.array(nearest)[places]


def _scores(matches: np.ndarray, lengths: np.ndarray, closest: np.ndarray) -> list[float]:
    """matches: [candidates, orders]. The mean BLEU up to each order."""
    totals = np.maximum(lengths[:, None] - np.arange(_LONGEST), 1)
    log_precisions = np.log(np.maximum(matches, _EPSILON) / totals)
    log_brevity = np.minimum(0, 1 - closest / totals[:, 0])
    each = np.exp(log_brevity[:, None] + log_precisions.cumsum(1) / np.arange(1, _LONGEST + 1))
    return (each * (matches[:, :1] > 0)).mean(0).tolist()
