"""Figures with their spread, as the cells of a table."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.feature_extraction.text import TfidfVectorizer

GROUP = 32  # the documents among which a text's source is ranked


def interval(statistic: Callable[..., float], *columns: Sequence[float], style: str) -> str:
    """A statistic of these columns, with a 95% interval from resampling their rows."""
    data = [np.asarray(each) for each in columns]
    options = {"paired": True, "vectorized": False, "method": "percentile", "n_resamples": 2000}
    low, high = scipy.stats.bootstrap(data, statistic, rng=0, **options).confidence_interval
    return f"{statistic(*data):{style}} ({low:{style}} to {high:{style}})"


def mean_and_error(values: Sequence[float], style: str = ".1f") -> str:
    return f"{np.mean(values):{style}} ± {scipy.stats.sem(values):{style}}"


def perplexity(scored: pd.DataFrame) -> float:
    """`scored` has each document's `log_likelihood` and `tokens`."""
    return np.exp(-scored.log_likelihood.sum() / scored.tokens.sum())


def perplexity_ratio(scored: pd.DataFrame, baseline: pd.DataFrame) -> str:
    assert scored.tokens.equals(baseline.tokens), "They are not of the same documents."
    gaps = baseline.log_likelihood - scored.log_likelihood
    return interval(lambda gap, n: np.exp(gap.sum() / n.sum()), gaps, scored.tokens, style=".3f")


def source_first(written: list[str], held_out: list[str], group: int = GROUP) -> np.ndarray:
    """Whether each text is nearer to its source than to the others of its group. A tie is a miss.

    The sources are the first of the `held_out` texts. All of those give TF-IDF its weights.
    """
    words = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit(held_out)
    cosines = (words.transform(written) @ words.transform(held_out[: len(written)]).T).toarray()
    groups = np.arange(len(written)) // group
    rivals = (cosines >= cosines.diagonal()[:, None]) & (groups[:, None] == groups)
    return rivals.sum(1) == 1


def share(hits: Sequence[bool]) -> str:
    return mean_and_error(np.asarray(hits, dtype=float), ".0%")


def repeated_trigrams(text: str) -> float:
    """The share of a text's word trigrams that have occurred in it before."""
    words = text.lower().split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0
