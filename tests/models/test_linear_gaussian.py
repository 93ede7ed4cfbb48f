import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import ppl_models as ppl
from ppl_models.guides import Exact, MeanField
from ppl_models.infer.importance import importance_weights

MODELS = st.builds(
    ppl.LinearGaussian,
    st.integers(1, 4),
    dense=st.booleans(),
    noise=st.floats(0.3, 3),
    seed=st.integers(0, 99),
)


def kalman(model, x):
    """log p(x), and the mean and covariance of (z_t, z_n) given all of x."""
    A, B, C = (each.double().numpy() for each in (model.A, model.B, model.C))
    one, none = np.eye(len(A)), np.zeros_like(A)
    move, read = np.block([[one, none], [B, A]]), np.hstack([none, C])
    mean, covariance, total = np.zeros(2 * len(A)), linalg.block_diag(one, none), 0
    for seen in x.double().numpy():
        mean = move @ mean
        covariance = move @ covariance @ move.T + linalg.block_diag(none, 0.25 * one)
        spread = read @ covariance @ read.T + model.noise**2 * one
        total += stats.multivariate_normal(read @ mean, spread).logpdf(seen)
        gain = covariance @ read.T @ np.linalg.inv(spread)
        mean, covariance = mean + gain @ (seen - read @ mean), covariance - gain @ read @ covariance
    return total, mean, covariance


@given(MODELS, st.integers(1, 9))
def test_the_likelihood_and_posterior_are_a_kalman_filters(model, n):
    (x,) = model.sample(1, sentences=(n, n))
    total, mean, covariance = kalman(model, x)
    assert model.log_likelihood([x]).item() == pytest.approx(total, abs=1e-6)
    posterior, ends = model.posterior(x), [*range(model.local_dim), *range(-model.local_dim, 0)]
    assert posterior.mean[ends].numpy() == pytest.approx(mean, abs=1e-6)
    assert posterior.covariance_matrix[ends][:, ends].numpy() == pytest.approx(covariance, abs=1e-6)


@given(MODELS)
def test_the_exact_guide_gives_every_particle_the_weight_p_of_x(model):
    documents = model.sample(4, sentences=(1, 7))
    log_weights, *_ = importance_weights(model, Exact(model), model.collate(documents), 5, chunk=3)
    exact = model.log_likelihood(documents).expand(5, -1)
    torch.testing.assert_close(log_weights, exact, atol=2e-3, rtol=0)


def test_samples_have_the_entropy_that_the_likelihood_implies():
    model = ppl.LinearGaussian(dense=True)
    documents = model.sample(1500, sentences=(3, 3))
    fitted = stats.multivariate_normal(cov=np.cov(torch.stack(documents).flatten(1).T))
    assert -model.log_likelihood(documents).mean() == pytest.approx(fitted.entropy(), abs=0.03)


def test_only_dense_matrices_correlate_the_dimensions():
    for dense in (False, True):
        covariance = ppl.LinearGaussian(dense=dense).posterior(torch.ones(3, 2)).covariance_matrix
        assert (covariance[0::2, 1::2].abs().max() > 0.01) == dense


def test_a_run_of_it_reloads_and_scores_in_the_documents_order(tmp_path):
    model = ppl.LinearGaussian(3, dense=True, seed=4)
    documents = model.sample(30)
    run = ppl.fit(model, MeanField(model), documents, steps=3, out=tmp_path, progress=False)
    assert ppl.load(tmp_path).evaluate(documents) == run.evaluate(documents)
    table = ppl.Run(model, Exact(model)).evaluate(documents, particles=2).per_document
    exact = [kalman(model, x)[0] for x in documents]
    assert table.log_likelihood.tolist() == pytest.approx(exact, abs=1e-3)
    assert not table.loose.any()
    with pytest.raises(ppl.InputError, match="cannot"):
        run.generate(1)


@pytest.mark.parametrize(
    "documents", [[], ["A text."], [torch.ones(3, 5)], [torch.ones(0, 2)], [torch.ones(2, 2) / 0]]
)
def test_other_documents_are_refused(documents):
    with pytest.raises(ppl.InputError, match=r"\[sentences, 2\]"):
        ppl.LinearGaussian().log_likelihood(documents)
