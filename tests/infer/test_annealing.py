"""Annealing against exact answers: closed forms, quadrature and a known entropy."""

import math
import warnings

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import Bernoulli, Categorical, Dirichlet, Gamma, Normal, Poisson
from scipy import stats
from torch import nn

import ppl_models as ppl
from ppl_models.guides import Laplace
from ppl_models.infer.ais import gaussian
from ppl_models.infer.ais.annealing import Annealer, searching

MODEL = ppl.LinearGaussian(3, dense=True)
DOCUMENTS = [x for n in (1, 3, 12) for x in MODEL.sample(1, sentences=(n, n), seed=n)]
EXACT = MODEL.log_likelihood(DOCUMENTS)
QUIET = {"progress": False}


def poor(batch):
    """Far off, and too narrow."""
    with pyro.plate("documents", len(batch)):
        pyro.sample("z_t", Normal(torch.full([3], 2.0), 0.2).to_event(1))
        pyro.sample("z", ppl.Padded(Normal(-batch.x, 0.2).to_event(1), batch.sentence_mask))


class Scalar(nn.Module):
    """x ~ N(mean(z), noise), with z ~ N(0, 1)."""

    def __init__(self, mean, noise):
        super().__init__()
        self.mean, self.noise = mean, noise

    def collate(self, documents):
        return torch.tensor(documents)

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            z = pyro.sample("z", Normal(0.0, 1.0))
            pyro.sample("x", Normal(self.mean(z), self.noise), obs=x)

    def on_a_grid(self, x):
        z = torch.linspace(-8, 8, 8001).double()
        joint = Normal(0.0, 1.0).log_prob(z) + Normal(self.mean(z), self.noise).log_prob(x)
        return z, joint.softmax(0), joint.logsumexp(0).item() + math.log(16 / 8000)


def standard(x):
    with pyro.plate("documents", len(x)):
        pyro.sample("z", Normal(torch.full_like(x, 0.5), 0.5))


def assert_unbiased(estimates, exact, most_error):
    ratios = (estimates - exact).exp()
    error = ratios.std() / math.sqrt(len(ratios))
    assert error < most_error
    assert abs(ratios.mean() - 1) < 3.5 * error


def test_a_poor_guide_still_gives_the_exact_answer():
    batch = MODEL.collate(DOCUMENTS)
    assert (ppl.estimate(MODEL, poor, batch).log_likelihood < EXACT - 10).all()
    found = ppl.estimate(MODEL, poor, batch, estimator="ais")
    assert found.log_likelihood.tolist() == pytest.approx(EXACT.tolist(), abs=0.1)
    assert found.estimator == "ais"
    assert not found.loose.any()


def test_beyond_the_most_axes_the_chains_make_up_for_the_fit(monkeypatch):
    monkeypatch.setattr(gaussian, "_MOST_AXES", 3)  # of 12 dimensions
    found = ppl.estimate(
        MODEL, poor, MODEL.collate(DOCUMENTS[1:2] * 40), particles=7, temperatures=25
    )
    assert found.se.mean() > 0.05  # so the start was not the posterior
    assert_unbiased(found.log_likelihood, EXACT[1], 0.15)


def test_it_finds_a_second_mode_and_its_standard_error_is_calibrated():
    model, x = Scalar(torch.square, 0.4), torch.tensor(2.5)
    *_, exact = model.on_a_grid(x)
    found = ppl.estimate(model, standard, x.expand(300), estimator="ais")
    assert_unbiased(found.log_likelihood, exact, 0.04)  # one mode alone would give a half
    assert 0.75 < found.se.square().mean().sqrt() / found.log_likelihood.std() < 1.25


class Misled(Scalar):
    def has_stand_in(self, batch):
        return True

    def stand_in(self, batch, latents):
        return Scalar(lambda z: 0.6 * z - 0.5, 1.2)


@pytest.mark.parametrize("temperatures", [1, 6])
def test_a_stand_in_that_is_wrong_leaves_it_unbiased(temperatures):
    model, x = Misled(lambda z: z + z**3 / 4, 0.7), torch.tensor(1.0)
    z, weights, exact = model.on_a_grid(x)
    assert abs(model.stand_in(None, None).on_a_grid(x)[2] - exact) > 0.1
    found = ppl.estimate(model, standard, x.expand(6000), particles=2, temperatures=temperatures)
    assert_unbiased(found.log_likelihood, exact, 0.015)
    assert (
        found.log_likelihood.mean() < exact - 0.15
    )  # so a bias of the logarithm's size would show
    q = Normal(0.5, 0.5).log_prob(z).softmax(0)
    elbo = exact + (q * (weights / q).log())[q > 1e-10].sum()
    assert abs(found.elbo.mean() - elbo) < 0.05


def test_many_chains_also_cover_what_a_stand_in_leaves_out():
    """The stand-in's posterior has one mode, and the model's has two."""

    class OneSided(Misled):
        def stand_in(self, batch, latents):
            return Scalar(lambda z: 3 * z - 2.25, 0.4)

    model, x = OneSided(torch.square, 0.4), torch.tensor(2.5)
    found = ppl.estimate(model, standard, x.expand(400), particles=64)
    assert_unbiased(found.log_likelihood, model.on_a_grid(x)[2], 0.05)


def test_the_bracket_holds_the_exact_value_and_narrows():
    model, blanks = Misled(lambda z: 2 * z, 0.7), [0.0] * 120
    wide, narrow = (
        ppl.analysis.bracket(ppl.Run(model, standard), blanks, particles=chains, **QUIET)
        for chains in (1, 64)
    )
    entropy = stats.norm(0, math.hypot(2, 0.7)).entropy()
    assert wide.lower.value + 2 * wide.lower.se < -entropy < wide.upper.value - 2 * wide.upper.se
    assert 0 < narrow.width.value < wide.width.value / 5
    assert narrow.lower.value == pytest.approx(-entropy, abs=3 * (0.5 / len(blanks)) ** 0.5)


def test_backwards_the_inverse_of_p_of_x_is_unbiased():
    model, x = Scalar(torch.square, 0.4), torch.tensor(2.5)
    z, weights, exact = model.on_a_grid(x)
    with searching(model):
        annealer = Annealer(model, standard, x.expand(3000), 8, 4, vectorized=True)
        found, true = annealer.forward(), z[weights.multinomial(3000, True)].float()
        upper = annealer.upper_bound(found, {"z": true})
    assert upper.mean() > exact + 0.1
    assert found.log_weights.logsumexp(0).mean() - math.log(8) < exact - 0.1
    # It averages logarithms over the chain that is replaced, which can only lower this a little.
    assert 0.9 < (exact - upper).exp().mean() < 1.03


class Counts(nn.Module):
    """A rate, a simplex, an enumerated site and an inner plate, each with a closed form."""

    def collate(self, documents):
        return torch.tensor(documents)

    def forward(self, x):
        with pyro.plate("documents", len(x), dim=-2):
            rate = pyro.sample("rate", Gamma(2.0, 1.0))
            shares = pyro.sample("shares", Dirichlet(torch.ones(3)))
            kind = pyro.sample("kind", Categorical(shares), infer={"enumerate": "parallel"})
            pyro.sample("flag", Bernoulli(0.1 + 0.3 * kind), obs=x.new_ones(len(x), 1))
            with pyro.plate("items", x.shape[1], dim=-1):
                pyro.sample("x", Poisson(rate), obs=x)


def test_constrained_and_enumerated_latents_in_nested_plates():
    def guide(x):
        with pyro.plate("documents", len(x), dim=-2):
            pyro.sample("rate", Gamma(2.0, 1.0))
            pyro.sample("shares", Dirichlet(torch.ones(3)))

    x = torch.tensor([[3.0, 5.0], [0.0, 1.0]])
    total = x.sum(1)
    exact = (
        (total + 2).lgamma() - (x + 1).lgamma().sum(1) - (total + 2) * math.log(3) + math.log(0.4)
    )
    found = ppl.estimate(Counts(), guide, x, particles=7, temperatures=3)
    assert found.log_likelihood.tolist() == pytest.approx(exact.tolist(), abs=0.3)


def test_a_discrete_latent_is_refused_by_name():
    def model(x):
        with pyro.plate("documents", len(x)):
            pyro.sample("x", Normal(pyro.sample("coin", Bernoulli(0.5)), 1.0), obs=x)

    def guide(x):
        with pyro.plate("documents", len(x)):
            pyro.sample("coin", Bernoulli(0.5))

    with pytest.raises(ppl.InputError, match='cannot move "coin"'):
        ppl.estimate(model, guide, torch.ones(2), estimator="ais")
    with pytest.raises(ppl.InputError, match="temperatures is for"):
        ppl.estimate(MODEL, poor, MODEL.collate(DOCUMENTS), estimator="is", temperatures=3)


def test_it_warns_only_when_the_weights_are_uneven():
    data = np.linspace(1, 2, 10).tolist()
    with warnings.catch_warnings(action="error"):
        ppl.Run(Misled(lambda z: 0.7 * z, 1.0), standard).evaluate(data, **QUIET)
    with pytest.warns(ppl.LooseWarning, match="more temperatures"):
        ppl.Run(Misled(lambda z: z, 0.1), standard).evaluate(data, **QUIET)


def test_the_true_posterior_has_the_exact_moments_and_its_diagnostics():
    run, exact = ppl.Run(MODEL, poor), MODEL.posterior(DOCUMENTS[1])
    found = run.posterior(DOCUMENTS[1:2], method="ais", draws=600, **QUIET)
    mean, scale = (torch.cat([found.z_t[at][0], found.z[at][0].flatten()]) for at in range(2))
    assert ((mean - exact.mean) / exact.stddev).abs().max() < 0.2
    assert (scale / exact.stddev).log().abs().max() < 0.15
    assert found.diagnostics.log_likelihood[0] == pytest.approx(EXACT[1].item(), abs=0.05)
    stats = found.to_arviz().sample_stats
    assert stats.log_weight.shape == (1, 600, 1)
    assert stats.ess.item() == found.diagnostics.ess[0] > 400
    ax = ppl.analysis.plot_posterior(found, run.posterior(DOCUMENTS[1:2]))
    assert ax.containers[1].lines[0].get_ydata().tolist() == [2, 2, 2]


def test_the_true_posteriors_draws_are_resampled_by_their_weights():
    model, x = Misled(lambda z: z + z**3 / 4, 0.7), 1.0
    z, weights, _ = model.on_a_grid(torch.tensor(x))
    found = ppl.Run(model, standard).posterior([x], method="ais", draws=4000, **QUIET)["z"]
    mean = weights @ z
    assert abs(found.draws.mean() - mean) < 0.04
    assert abs(found.scale - (weights @ (z - mean) ** 2).sqrt()) < 0.04


@settings(max_examples=5)
@given(st.integers(1, 3), st.floats(0.3, 3), st.integers(0, 99))
def test_laplace_is_the_exact_posterior_of_a_linear_model(dim, noise, seed):
    model = ppl.LinearGaussian(dim, dense=True, noise=noise, seed=seed)
    documents = model.sample(2, seed=seed)
    found = ppl.estimate(model, Laplace(model), model.collate(documents), particles=4)
    assert found.elbo.tolist() == pytest.approx(model.log_likelihood(documents).tolist(), abs=0.01)


def test_compare_measures_each_guide_from_one_estimate():
    model, data = Scalar(lambda z: 2 * z, 1.0), [0.5, 2.0, -1.0]
    guides = {"standard": standard, "laplace": Laplace(model)}
    table = ppl.compare(model, guides, data, particles=400, estimator="ais", **QUIET)
    posteriors = Normal(0.4 * torch.tensor(data), 0.2**0.5)
    kl = torch.distributions.kl_divergence(Normal(0.5, 0.5), posteriors).numpy()
    assert table.kl_to_posterior.tolist() == pytest.approx([kl.mean(), 0], abs=0.1)
    assert table.elbo_se.tolist() == pytest.approx([0, kl.std(ddof=1) / 3**0.5], abs=0.1)
    assert table.log_likelihood.nunique() == 1
    quality = ppl.analysis.guide_quality(
        ppl.Run(model, standard), data, particles=400, estimator="ais", refine=1, **QUIET
    )
    assert quality.kl_to_posterior.value == pytest.approx(kl.mean(), abs=0.1)
    assert "at least" not in quality.verdict
