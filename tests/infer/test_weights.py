import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_models as ppl
from ppl_models.guides import Exact, MeanField
from ppl_models.infer.importance import effective_size, log_mean, pareto_k


@given(st.lists(st.floats(-20, 20), min_size=1, max_size=30), st.floats(-1e4, 1e4))
def test_the_mean_and_the_effective_size_at_any_scale(values, shift):
    weights, logs = np.exp(values), torch.tensor(values, dtype=torch.float64)[:, None] + shift
    assert log_mean(logs).item() - shift == pytest.approx(np.log(weights.mean()), abs=1e-8)
    assert effective_size(logs).item() == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


@pytest.mark.parametrize("shape", [0.2, 0.7, 1.5])
def test_pareto_k_finds_a_known_tail(shape):
    weights = stats.genpareto(shape).rvs((5000, 30), random_state=0)
    assert pareto_k(torch.tensor(weights).log() - 900).mean() == pytest.approx(shape, abs=0.07)


def test_pareto_k_of_too_few_equal_or_very_unequal_weights():
    assert pareto_k(torch.randn(20, 1).double()).isnan()
    assert pareto_k(torch.zeros(100, 1).double()).isnan()
    assert (pareto_k(torch.randn(100, 20).double() * 2000) > 2).all()


def test_evaluate_warns_of_loose_estimates_alone(recwarn):
    model = ppl.LinearGaussian()
    documents = model.sample(5, sentences=(8, 8))
    tight = ppl.Run(model, Exact(model)).evaluate(documents)
    assert (tight.loose, tight.pareto_k, len(recwarn)) == (0, None, 0)
    with pytest.warns(ppl.LooseWarning, match="5 of 5 documents.*Pareto k"):
        loose = ppl.Run(model, MeanField(model)).evaluate(documents)
    assert loose.log_likelihood < loose.exact - 5
    assert math.isclose(loose.ess, loose.per_document.ess.median())
