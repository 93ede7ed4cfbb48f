import math

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import SVI, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO

import ppl_models as ppl
from helpers import shake, stories
from ppl_models.guides import Exact, MeanField

MODEL = ppl.LinearGaussian()
DOCUMENTS = MODEL.sample(6, sentences=(1, 4))
BATCH = MODEL.collate(DOCUMENTS)
EXACT = MODEL.log_likelihood(DOCUMENTS)


@pytest.fixture
def guide():
    guide = MeanField(MODEL)
    shake(guide)
    return guide


def training(run):
    return [record for record in run.history if record["split"] == "train"]


def test_the_schedules_written_out():
    assert [ppl.LinearSchedule(4, peak=2)(step) for step in range(6)] == [0, 0.5, 1, 1.5, 2, 2]
    assert [ppl.CyclicalSchedule(4)(step) for step in range(6)] == [0, 0.5, 1, 1, 0, 0.5]
    assert ppl.LinearSchedule(0)(0) == 1


@given(st.integers(1, 50), st.floats(0, 1), st.floats(0, 5), st.integers(0, 999))
def test_a_cycle_repeats_and_stays_under_its_peak(period, rise, peak, step):
    schedule = ppl.CyclicalSchedule(period, rise, peak)
    assert 0 <= schedule(step) == schedule(step + period) <= peak * (1 + 1e-12)


def test_a_schedule_follows_the_steps_of_stock_svi_and_not_its_evaluations(guide):
    elbo = ppl.ELBO({"z_t": ppl.LinearSchedule(2), "z": 0.25})
    svi, seen = SVI(MODEL, guide, pyro.optim.Adam({}), elbo), []
    for _ in range(4):
        loss = svi.step(BATCH)
        seen.append(elbo.betas)
        terms = elbo.terms
        wanted = terms.reconstruction - seen[-1]["z_t"] * terms.kl["z_t"] - 0.25 * terms.kl["z"]
        assert loss == pytest.approx(-wanted.sum().item(), rel=1e-5)
        svi.evaluate_loss(BATCH)
    assert seen == [{"z_t": beta, "z": 0.25} for beta in (0, 0.5, 1, 1)]


def test_free_bits_floor_each_documents_kl_at_each_level(guide):
    def at(**options):
        torch.manual_seed(0)
        elbo = ppl.ELBO(**options)
        loss = elbo.differentiable_loss(MODEL, guide, BATCH)
        return elbo, torch.autograd.grad(loss, guide.local_head.mlp[0].weight)[0]

    plain, _ = at()
    floor = plain.terms.kl["z"].median().item()  # so some documents are under it, and some over
    floored, _ = at(free_bits={"z": floor})
    lost = (floor - plain.terms.kl["z"]).clamp(min=0)
    torch.testing.assert_close(floored.objective, plain.objective - lost)
    torch.testing.assert_close(floored.terms.elbo, plain.terms.elbo)
    torch.testing.assert_close(at(free_bits=1e4)[1], at(beta=0)[1])


@pytest.mark.parametrize("vectorize", [True, False])
def test_iwae_is_pyros_renyi_bound_of_each_document_alone(guide, vectorize):
    """Over a whole batch, Pyro's takes one weight for all documents, which is looser."""
    ours = ppl.IWAE(5, vectorize_particles=vectorize)
    ours.loss(MODEL, guide, MODEL.collate(DOCUMENTS[:2] * 3000))
    found = ours.objective.view(-1, 2)
    for x, mean, error in zip(DOCUMENTS, found.mean(0), found.std(0) / 300**0.5, strict=False):
        pyros, alone = RenyiELBO(0, 5, 1, vectorize_particles=True), MODEL.collate([x])
        wanted = -sum(pyros.loss(MODEL, guide, alone) for _ in range(300)) / 300
        assert abs(mean - wanted) < 4 * error
        assert error < 0.05 * abs(mean)
    assert (ours.terms.elbo.view(-1, 2).mean(0) + 1 < found.mean(0)).all()


def test_iwae_is_exact_with_the_exact_guide():
    bound = ppl.IWAE(3)
    bound.loss(MODEL, Exact(MODEL), BATCH)
    assert bound.objective.tolist() == pytest.approx(EXACT.tolist(), abs=1e-3)


def test_iwae_trains_under_stock_svi(guide):
    bound = ppl.IWAE(8)
    svi = SVI(MODEL, guide, pyro.optim.Adam({"lr": 3e-3}), bound)
    losses = [svi.step(BATCH) for _ in range(100)]
    shortfall = (sum(losses[-20:]) / 20 + EXACT.sum()) / len(DOCUMENTS)
    assert 0 < shortfall < 1 < (losses[0] + EXACT.sum()) / len(DOCUMENTS)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.1},
        {"free_bits_global": 50, "free_bits_local": 50},
        {"objective": "iwae"},
        {"objective": ppl.ELBO(beta=5)},
        {"objective": Trace_ELBO(2)},
        {"objective": TraceMeanField_ELBO()},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_whatever_is_optimised_the_true_elbo_is_reported(guide, settings):
    many = DOCUMENTS * 500
    true = ppl.estimate(MODEL, guide, BATCH, particles=3000).elbo.mean().item()
    still = {"steps": 1, "batch_size": len(many), "new_learning_rate": 1e-12, "valid_size": 0}
    (record,) = training(ppl.fit(MODEL, guide, many, progress=False, **still, **settings))
    elbo = record["reconstruction"] - record["kl_global"] - record["kl_local"]
    assert elbo == pytest.approx(true, rel=0.04)
    assert record["loss"] * record["tokens"] == pytest.approx(-elbo * len(many), rel=1e-4)
    is_the_elbo = type(settings.get("objective")) in (Trace_ELBO, TraceMeanField_ELBO)
    assert math.isclose(record["objective"], record["loss"], rel_tol=0.05) == is_the_elbo


def test_an_objective_with_a_gradient_and_no_value_trains(guide):
    objective = pyro.infer.TraceTailAdaptive_ELBO(8, vectorize_particles=True)
    steps = training(ppl.fit(MODEL, guide, DOCUMENTS, steps=30, objective=objective))
    assert steps[-1]["objective"] == pytest.approx(steps[-1]["loss"])
    assert steps[-1]["loss"] < 0.8 * steps[0]["loss"]


def test_cycles_and_beta_from_the_settings(make_pair):
    settings = {"steps": 8, "topic_steps": 0, "kl_cycles": 2, "beta": 0.5, "progress": False}
    run = ppl.fit(*make_pair(preset="paper"), stories(9), **settings)
    assert [record["beta_local"] for record in training(run)] == [0, 0.25, 0.5, 0.5] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "iwae", "beta": 2}, "no KL term"),
        ({"rate": 5, "beta": 2}, "by itself"),
        ({"objective": ppl.IWAE(), "particles": 3}, "takes the place of particles"),
        ({"objective": ppl.IWAE}, "an instance"),
        ({"objective": pyro.infer.JitTrace_ELBO()}, "Leave out Jit"),
        ({"kl_cycles": 3}, "kl_warmup above 0"),
        ({"objective": ppl.ELBO({"z_t": 1, "z": 1, "zz": 1})}, "names zz"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(guide, settings, message):
    with pytest.raises(ppl.InputError, match=message):
        ppl.fit(MODEL, guide, DOCUMENTS, steps=1, progress=False, **settings)
