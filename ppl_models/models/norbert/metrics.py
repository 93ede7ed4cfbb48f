"""Accuracy, BLEU and Masked BLEU of reconstructions, from counts that add up over documents."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU

from ppl_models.text.bleu import UNSPACED_CHARACTER

_ORDERS = range(1, 5)
_SENTENCE_BLEU = BLEU(effective_order=True)  # for its counts alone, which that does not change


def bleu_counts(candidate: str, reference: str) -> list[int]:
    """The two lengths, the matches of each order, and the candidate's n-grams of each order."""
    candidate, reference = (UNSPACED_CHARACTER.sub(r" \g<0> ", e) for e in (candidate, reference))
    score = _SENTENCE_BLEU.sentence_score(candidate, [reference])
    return [score.sys_len, score.ref_len, *score.counts, *score.totals]


def masked_bleu_counts(
    candidate: Sequence[Any], reference: Sequence[Any], masked: Sequence[bool]
) -> list[int]:
    """As `bleu_counts`, where each side has only its n-grams that cover the place of a mask."""

    def grams(tokens: Sequence[Any], n: int) -> Counter[tuple[Any, ...]]:
        starts = (at for at in range(len(tokens) - n + 1) if any(masked[at : at + n]))
        return Counter(tuple(tokens[at : at + n]) for at in starts)

    matches = [(grams(candidate, n) & grams(reference, n)).total() for n in _ORDERS]
    totals = [grams(candidate, n).total() for n in _ORDERS]
    return [totals[0], grams(reference, 1).total(), *matches, *totals]


def bleu(counts: np.ndarray) -> float:
    """From 0 to 100, for [documents, 10] counts; NaN if the references are empty."""
    length, reference_length, *by_order = counts.sum(0).tolist()
    if not reference_length:
        return np.nan
    return BLEU.compute_bleu(by_order[:4], by_order[4:], length, reference_length, "exp").score


def share(counts: np.ndarray) -> float:
    """Of [documents, 2] counts, the first's sum over the second's; NaN if that is 0."""
    right, total = counts.sum(0).tolist()
    return right / total if total else np.nan
