"""Annealing's promise, on models that are hard for it: right, or too low and marked loose."""

import math

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.distributions import biject_to

import hard_models
import ppl_models as ppl
from hard_models import CASES, Program, one_latent
from ppl_models.guides import Laplace
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import effort_for

QUIET = {"progress": False}


def errors_of(case, seed=0, **options):
    run = ppl.Run(*case.pair())
    table = run.evaluate(case.documents, seed=seed, **QUIET, **options).per_document
    return table.assign(error=table.log_likelihood - case.answers())


def assert_right(table):
    allowed = np.maximum(0.4, 3 * table.log_likelihood_se)
    assert (table.error.abs() <= allowed).all(), table
    assert (table.log_likelihood_se < 0.35).all(), table


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_the_default_estimate_is_right_and_not_loose(name, seed):
    table = errors_of(CASES[name], seed, estimator="ais")
    assert_right(table)
    assert not table.loose.any(), table


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_on_a_model_that_is_too_hard_it_is_never_high_and_far_too_low_only_if_loose(seed):
    table = errors_of(hard_models.TOO_HARD, seed, estimator="ais")
    noise = 3 * table.log_likelihood_se
    assert (table.error <= np.maximum(0.4, noise)).all(), table
    # About a third of the estimates are half a nat too low, and are not called loose.
    assert (table.loose | (-table.error <= np.maximum(0.8, noise))).all(), table


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("Dirichlet(0.3), with its exact posterior", "Gamma(0.1)", "Beta(0.01, 0.01)"),
        *("a million trials", "a uniform's end", "thin in 5 of 10 directions"),
        *("two thin modes", "two unequal modes", "a wave", "a Cauchy prior"),
    ],
)
def test_many_documents_together_are_as_right(name):
    case = CASES[name]
    many = case.documents * math.ceil(20 / len(case.documents))
    exact = np.tile(case.answers(), len(many) // len(case.documents))
    table = ppl.Run(*case.pair()).evaluate(many, estimator="ais", **QUIET).per_document
    assert_right(table.assign(error=table.log_likelihood - exact))
    assert not table.loose.any()


def test_easy_documents_stop_after_the_first_pass_unless_one_has_two_modes():
    easy = hard_models.gamma(2.0, 1.0, [float(count) for count in range(16)])
    table = errors_of(easy, estimator="ais")
    assert_right(table)
    assert table.ess.median() <= 32
    squares = CASES["two modes"]._replace(documents=[-0.3] * 15 + [4.0])
    table = errors_of(squares, estimator="ais")
    assert_right(table)
    assert table.ess.min() > 32


@pytest.mark.parametrize("fault", ["sorts", "centres"])
def test_documents_that_would_change_each_other_are_annealed_alone(fault):
    class Meddling(Program):
        def collate(self, documents):
            batch = super().collate(documents)
            return batch.sort().values if fault == "sorts" else batch - batch.mean()

    case = hard_models.noisy(hard_models.NORMAL, stats.norm(), hard_models.same, 1.0, [3.0, -1.0])
    table = errors_of(case._replace(model=Meddling(case.model.body)), estimator="ais")
    seen = case.documents if fault == "sorts" else [0, 0]
    assert table.log_likelihood.tolist() == pytest.approx(
        stats.norm(0, 2**0.5).logpdf(seen), abs=0.02
    )


@pytest.mark.parametrize(("outputs", "chains"), [(10, 256), (30_000, 32)])
@pytest.mark.parametrize("documents", [1, 20])
def test_a_model_whose_particles_are_costly_is_not_small(outputs, chains, documents):
    model = one_latent(
        hard_models.NORMAL,
        lambda h: dist.Normal(h[..., None].expand(*h.shape, outputs).exp(), 1.0).to_event(1),
    )
    assert effort_for(Coordinates(model, torch.zeros(documents, outputs))).chains == chains


def test_a_guide_that_is_near_a_funnels_posterior_does_not_beat_annealing():
    def near(x):
        pyro.sample("v", dist.Normal(x.square().mean(-1).log(), 0.45))
        pyro.sample("h", dist.Normal(x, 0.1).to_event(1))

    case = hard_models.funnel(hard_models.FUNNEL[1:3])._replace(guide=Program(near))
    table = errors_of(case, estimator="ais")
    assert_right(table)
    assert (table.elbo - case.answers()).between(-0.5, 0.1).all(), table
    assert (table.log_likelihood > table.elbo - 0.2).all(), table


@settings(max_examples=6)
@given(st.floats(-3, 1), st.floats(-6, 3), st.integers(0, 99))
def test_any_gamma_poisson_is_right_for_its_own_draws(log_shape, log_rate, seed):
    shape, rate = 10**log_shape, 10**log_rate
    count = stats.nbinom(shape, rate / (1 + rate)).rvs(random_state=seed)
    case = hard_models.gamma(shape, rate, [float(np.float32(count))])
    assert_right(errors_of(case, seed, estimator="ais"))


def test_documents_of_one_batch_each_get_their_own_answer():
    case = CASES["Dirichlet(0.3), with its exact posterior"]
    found = ppl.estimate(*case.pair(), case.model.collate(case.documents), estimator="ais")
    assert found.log_likelihood.tolist() == pytest.approx(case.answers(), abs=0.2)


def test_a_mode_that_only_the_guide_knows_is_not_passed_over_in_silence():
    """Nearly all of p(x) is in a spike that no search finds. The guide's mean is far from it."""

    def with_a_spike(sure):
        shares = dist.Categorical(torch.tensor([1 - sure, sure]))
        parts = dist.Normal(torch.tensor([0.0, 3.0]), torch.tensor([1.0, 1e-5]))
        return dist.MixtureSameFamily(shares, parts)

    def body(x):
        h = pyro.sample("h", dist.Normal(0.0, 1.0))
        pyro.sample("x", with_a_spike(0.99), obs=h + x)

    guide = Program(lambda x: pyro.sample("h", with_a_spike(0.5)))
    found = ppl.estimate(Program(body), guide, torch.zeros(1), estimator="ais")
    exact = math.log(0.01 * stats.norm(0, 2**0.5).pdf(0) + 0.99 * stats.norm.pdf(3))
    assert found.log_likelihood < exact - 0.4
    assert found.loose


def test_too_few_chains_or_temperatures_are_marked_loose():
    case = CASES["256 modes"]
    for options in ({"temperatures": 2}, {"particles": 2, "estimator": "ais"}):
        table = errors_of(case, **options)
        assert table.error[0] < -1
        assert table.loose[0]


@pytest.mark.parametrize("estimator", ["is", "ais"])
def test_large_counts_are_scored_in_float64_and_the_model_stays_in_float32(estimator):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    case = CASES["counts of ten million"]
    model = one_latent(dist.Gamma(2.0, 1e-7), lambda h: dist.Poisson(layer(h[..., None])[..., 0]))
    guide = Program(lambda x: pyro.sample("h", dist.Gamma(2 + x, 1 + 1e-7)))
    found = ppl.estimate(model, guide, torch.tensor([1e7]), estimator=estimator)
    assert found.log_likelihood.item() == pytest.approx(case.exact(1e7), abs=0.05)
    assert found.elbo.item() == pytest.approx(case.exact(1e7), abs=0.05)
    assert layer.weight.dtype == torch.get_default_dtype() == torch.float32


def test_the_true_posterior_has_both_modes():
    run = ppl.Run(*CASES["two modes"].pair())
    draws = run.posterior([4.0], method="ais", draws=400, **QUIET)["h"].draws
    assert 0.35 < (draws > 0).float().mean() < 0.65
    assert draws.abs().mean() == pytest.approx(2, abs=0.02)


def test_the_true_posterior_of_a_sparse_latent_stays_on_its_support():
    case = CASES["Dirichlet(0.01)"]
    found = ppl.Run(*case.pair()).posterior(case.documents[:1], method="ais", draws=300, **QUIET)
    shares = (np.array(case.documents[0]) + 0.01) / 20.06
    assert found["h"].mean[0].tolist() == pytest.approx(shares.tolist(), abs=0.03)
    assert found["h"].draws.dtype == torch.float32
    assert (found["h"].draws > 0).all()


def test_the_bracket_holds_a_sparse_models_likelihood():
    run = ppl.Run(*CASES["Dirichlet(0.3), with its exact posterior"].pair())
    found = ppl.analysis.bracket(run, [[20, 0, 0, 0, 0, 0]] * 3, **QUIET)
    assert found.per_document.eval("upper - lower").abs().max() < 0.1


LAPLACE = [
    "Gamma(0.1)",
    "counts of ten million",
    "a half-Cauchy scale",
    "Dirichlet(0.3), with its exact posterior",
    "a scaled Beta",
    "a scaled logit-normal",
    "uniform, with data beyond its ends",
    "an angle",
]


@pytest.mark.parametrize("name", LAPLACE)
def test_laplace_passes_the_check_and_is_near_the_posterior(name):
    case = CASES[name]._replace(guide=Laplace(CASES[name].model))
    assert not ppl.check_guide(*case.pair(), case.model.collate(case.documents)).warnings
    table = errors_of(case, estimator="is", particles=2000)
    assert table.error.between(-0.8, 0.15).all(), table
    assert (table.elbo < np.array(case.answers()) + 0.05).all(), table


def test_laplaces_elbo_is_close_for_a_positive_latent_and_exact_for_a_log_normal_one():
    case = hard_models.gamma(2.0, 1.0, [0, 3, 40])
    table = errors_of(case._replace(guide=Laplace(case.model)), estimator="is", particles=2000)
    assert table.elbo.tolist() == pytest.approx(case.answers(), abs=0.1)
    model = one_latent(dist.LogNormal(0.0, 2.0), lambda h: dist.Normal(h.log(), 1.0))
    found = ppl.estimate(model, Laplace(model), torch.tensor([6.0]), particles=4)
    assert found.elbo.item() == pytest.approx(stats.norm(0, 5**0.5).logpdf(6), abs=1e-3)


def test_a_guide_that_torch_maps_onto_the_priors_support_is_accepted_and_another_is_not():
    def onto(support):
        fitted = dist.TransformedDistribution(dist.Normal(0.0, 1.0), biject_to(support))
        return Program(lambda x: pyro.sample("h", fitted))

    model, x = one_latent(dist.Pareto(2.0, 3.0), dist.Poisson), torch.ones(2)
    assert not ppl.check_guide(model, onto(dist.constraints.greater_than(2.0)), x).warnings
    with pytest.raises(ppl.GuideError, match=r"from 1 to inf, and the prior's is .* from 2 to inf"):
        ppl.check_guide(model, onto(dist.constraints.greater_than(1.0)), x)


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.noise = nn.Linear(8, 8), 1.0

    def forward(self, x):
        shift = pyro.param("shift", torch.tensor(0.0))
        with pyro.plate("documents", len(x)):
            h = pyro.sample("h", dist.Normal(torch.zeros(8), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.layer(h) + shift, self.noise).to_event(1), obs=x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layer.weight.data[0, 1].add_(2),
        lambda model: model.layer.weight.data.copy_(model.layer.weight.data.flip(0)),
        lambda model: setattr(model, "noise", 0.3),
        lambda model: pyro.param("shift").data.add_(2),
    ],
    ids=["one weight", "the same weights in another order", "an attribute", "Pyro's store"],
)
def test_laplace_follows_any_change_of_its_model(change):
    def draw(guide):
        torch.manual_seed(0)
        return pyro.poutine.trace(guide).get_trace(torch.ones(1, 8)).nodes["h"]["value"]

    guide = Laplace(model := Tuned())
    before = draw(guide)
    assert torch.equal(draw(guide), before)
    change(model)
    assert not torch.allclose(draw(guide), before, atol=0.01)
    assert torch.equal(draw(guide), draw(Laplace(model)))


class Misled(Program):
    """Its stand-in is poor, so its chains have uneven weights."""

    def has_stand_in(self, batch):
        return True

    def stand_in(self, batch, latents):
        return one_latent(dist.Normal(0.0, 1.0), lambda h: dist.Normal(h, 3.0))


def test_arviz_sees_that_copies_of_a_chain_are_not_independent():
    body = one_latent(dist.Normal(0.0, 1.0), lambda h: dist.Normal(h, 0.2)).body
    model = Misled(body)
    run = ppl.Run(model, pyro.poutine.block(model.forward, hide=["x"]))
    found = run.posterior(np.linspace(-1, 1, 9).tolist(), method="ais", draws=400, **QUIET)
    ours, theirs = found.diagnostics.ess, arviz.ess(found.to_arviz().posterior).h.to_numpy()
    assert ours.median() < 120
    # Heavy chains lie near the mean, so a mean can be up to twice as precise as `ess` says.
    assert 0.7 < np.median(theirs / ours) < 2
