import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import Laplace, MultivariateNormal, Normal
from scipy import stats

from ppl_models import InputError, MarkovChain, Padded
from ppl_models.distributions.forms import as_normal

A, SCALE = 0.8, 0.5


def linear_step(previous, context):
    return Normal(A * previous + context, SCALE).to_event(1)


def joint(context, length, width):
    """z_i = A z_{i-1} + context + SCALE noise for i <= length, then padding, as one Gaussian."""
    lags = torch.arange(length)[:, None] - torch.arange(length)
    mixing = (A**lags).tril()
    loc = torch.cat([mixing.sum(1) * context, torch.zeros(width - length)])
    return MultivariateNormal(
        loc, scale_tril=torch.block_diag(SCALE * mixing, torch.eye(width - length))
    )


def chain_for(lengths, contexts):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return MarkovChain(linear_step, torch.zeros(1), contexts[:, None, None], mask)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_density_is_the_joint_gaussian(lengths):
    contexts, values = torch.randn(len(lengths)), torch.randn(5, len(lengths), max(lengths), 1)
    got = chain_for(lengths, contexts).log_prob(values)
    for d, length in enumerate(lengths):
        wanted = joint(contexts[d], length, max(lengths)).log_prob(values[:, d, :, 0])
        torch.testing.assert_close(got[:, d], wanted, atol=1e-3, rtol=1e-4)


def test_samples_have_the_joint_gaussians_moments():
    contexts = torch.tensor([1.0, -2.0], requires_grad=True)
    chain = chain_for([4, 2], contexts)
    for z in (chain.rsample([40_000]), chain.expand([40_000, 2]).rsample()):
        assert z.requires_grad
        for d, length in enumerate([4, 2]):
            wanted = joint(contexts[d], length, 4)
            torch.testing.assert_close(z[:, d, :, 0].mean(0), wanted.mean, atol=0.02, rtol=0)
            covariance = z[:, d, :, 0].T.cov()
            torch.testing.assert_close(covariance, wanted.covariance_matrix, atol=0.03, rtol=0)


def test_padded_wraps_any_distribution():
    padded = Padded(Laplace(torch.full([2], 5.0), 2.0).to_event(1), torch.tensor([[True, False]]))
    value = padded.sample()
    wanted = stats.laplace(5, 2).logpdf(value[0, 0]).sum() + stats.norm.logpdf(value[0, 1]).sum()
    assert padded.log_prob(value).item() == pytest.approx(wanted, abs=1e-4)
    draws = padded.expand([20_000, 1]).rsample()
    torch.testing.assert_close(draws.mean(0), padded.mean, atol=0.06, rtol=0)
    torch.testing.assert_close(draws.var(0), padded.variance, atol=0, rtol=0.06)
    assert as_normal(padded, value) is None


def test_padded_names_a_forgotten_to_event():
    with pytest.raises(InputError, match=r"to_event\(1\)"):
        Padded(Normal(torch.zeros(1, 2, 3), 1.0), torch.ones(1, 2, dtype=torch.bool))
