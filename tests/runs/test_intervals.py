import numpy as np
import pytest
from scipy import stats

from ppl_models.run.intervals import perplexity_error, perplexity_ratio


def test_matches_scipys_paired_bootstrap():
    random = np.random.default_rng(0)
    tokens = random.integers(50, 300, 80)
    theirs = -random.normal(4, 0.5, 80) * tokens
    ours = theirs + random.normal(0.1, 0.1, 80) * tokens

    def ratio(ours, theirs, tokens):
        return np.exp(-ours.sum() / tokens.sum()) / np.exp(-theirs.sum() / tokens.sum())

    data = (ours, theirs, tokens)
    wanted = stats.bootstrap(data, ratio, paired=True, method="percentile", random_state=1)
    expected = (ratio(*data), *wanted.confidence_interval)
    assert perplexity_ratio(*data, seed=0) == pytest.approx(expected, abs=2e-3)


def test_the_perplexitys_standard_error_matches_scipys_bootstrap():
    random = np.random.default_rng(0)
    tokens = random.integers(20, 300, 200)
    log_p = -random.normal(4, 0.5, 200) * tokens
    wanted = stats.bootstrap(
        (log_p, tokens), lambda a, n: np.exp(-a.sum() / n.sum()), paired=True, random_state=1
    )
    assert perplexity_error(log_p, tokens) == pytest.approx(wanted.standard_error, rel=0.03)
    assert perplexity_error(log_p[:1], tokens[:1]) is None
