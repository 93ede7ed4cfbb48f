"""The spread over documents of a perplexity, and of a comparison between two."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def bootstrap(statistic: Callable[[np.ndarray], float], documents: int, seed: int) -> Interval:
    """`statistic` is given documents' indices. The interval holds 95% of its resampled values."""
    random = np.random.default_rng(seed % 2**63)
    resampled = [statistic(random.integers(documents, size=documents)) for _ in range(_RESAMPLES)]
    low, high = np.nanquantile(resampled, [0.025, 0.975]).tolist()
    return Interval(float(statistic(np.arange(documents))), low, high)


def perplexity_ratio(
    log_p: np.ndarray, other_log_p: np.ndarray, tokens: np.ndarray, seed: int
) -> Interval:
    """One perplexity over the other, with a 95% interval from a paired bootstrap of documents."""
    gap = other_log_p - log_p
    logs = bootstrap(lambda at: gap[at].sum() / tokens[at].sum(), len(gap), seed)
    return Interval(*np.exp(logs).tolist())


def perplexity_error(log_p: np.ndarray, tokens: np.ndarray) -> float | None:
    """The standard error of exp(-sum log_p / sum tokens) over documents, by the delta method."""
    if len(log_p) < 2:
        return None
    rate = log_p.sum() / tokens.sum()
    of_rate = (log_p - rate * tokens).std(ddof=1) / tokens.mean() / len(log_p) ** 0.5
    return float(np.exp(-rate) * of_rate)
