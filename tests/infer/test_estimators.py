import math

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import MultivariateNormal, Normal

import ppl_models as ppl
from helpers import SMALL_GUIDE, batch_of, same_weights, shake, snapshot
from ppl_models.guides import Exact, Flow, LowRank, MeanField, Structured
from ppl_models.infer.importance import resampled
from ppl_models.infer.smc import smc

MODEL = ppl.LinearGaussian()
DOCUMENTS = [x for n in (1, 3, 4) for x in MODEL.sample(1, sentences=(n, n), seed=n)]
EXACT = MODEL.log_likelihood(DOCUMENTS)


def independent(batch):
    """Wider than the posterior, so that the weights have a finite variance."""
    with pyro.plate("documents", len(batch)):
        pyro.sample("z_t", Normal(torch.zeros(2), 1.0).to_event(1))
        each = Normal(batch.x * torch.tensor([0.7, 0.5]), 0.75).to_event(1)
        pyro.sample("z", ppl.Padded(each, batch.sentence_mask))


def chained(batch):
    def step(previous, context):
        z_t, x = context.chunk(2, -1)
        return Normal(0.7 * MODEL.transition(previous, z_t).mean + 0.25 * x, 0.55).to_event(1)

    with pyro.plate("documents", len(batch)):
        z_t = pyro.sample("z_t", Normal(0.2 * batch.x[:, 0], 1.0).to_event(1))
        context = ppl.MarkovChain.join(z_t.unsqueeze(-2), batch.x)
        pyro.sample("z", ppl.MarkovChain(step, MODEL.z_0, context, batch.sentence_mask))


@pytest.mark.parametrize("guide", [independent, chained])
@pytest.mark.parametrize("estimator", ["is", "smc"])
def test_converges_to_the_exact_value_from_below(guide, estimator):
    def shortfall(particles, copies):
        batch = MODEL.collate(DOCUMENTS * copies)
        found = ppl.estimate(MODEL, guide, batch, particles=particles, estimator=estimator)
        return EXACT - found.log_likelihood.view(copies, -1).mean(0)

    few, some, many = shortfall(2, 400), shortfall(16, 400), shortfall(50_000, 6)
    assert (few > some).all()
    assert (some[1:] > 0).all()  # one sentence is within the noise by then
    assert many.abs().max() < 0.05


@pytest.mark.parametrize("guide", [independent, chained])
@pytest.mark.parametrize("threshold", [None, 0.5, 1.0], ids=["is", "smc", "always resampling"])
def test_is_unbiased_in_p_of_x(guide, threshold):
    batch = MODEL.collate(DOCUMENTS[:2] * 20_000)
    if threshold is None:
        found = ppl.estimate(MODEL, guide, batch, particles=6).log_likelihood
    else:
        found, _ = smc(MODEL, guide, batch, 6, threshold)
    ratios = (found.view(-1, 2) - EXACT[:2]).exp()
    error = ratios.std(0) / math.sqrt(len(ratios))
    assert error.max() < 0.03
    assert ((ratios.mean(0) - 1).abs() < 3.5 * error).all()
    assert ratios.log().mean(0)[1] < -0.15  # so a bias of the logarithm's size would show


def test_smc_is_tighter_on_long_documents_with_a_quarter_of_the_particles():
    batch = MODEL.collate(MODEL.sample(100, sentences=(40, 40)))
    plain = ppl.estimate(MODEL, independent, batch, particles=64)
    sequential = ppl.estimate(MODEL, independent, batch, particles=16, estimator="smc")
    assert (sequential.log_likelihood - plain.log_likelihood).mean() > 10
    assert plain.loose.all()
    assert plain.pareto_k.median() > 1


def test_with_the_exact_guide_nothing_is_loose_and_smc_loses_little():
    batch = MODEL.collate(DOCUMENTS * 30)
    plain = ppl.estimate(MODEL, Exact(MODEL), batch, particles=30)
    assert plain.ess.tolist() == pytest.approx([30] * 90)
    assert not plain.loose.any()
    sequential = ppl.estimate(MODEL, Exact(MODEL), batch, particles=16, estimator="smc")
    assert abs((EXACT.repeat(30) - sequential.log_likelihood).mean()) < 0.3


@given(st.lists(st.floats(-30, 30), min_size=1, max_size=20))
def test_resampling_gives_each_particle_its_share_to_within_one(values):
    log_weights = torch.tensor(values, dtype=torch.float64)[:, None]
    children = resampled(log_weights, len(values))[:, 0].bincount(minlength=len(values))
    assert ((children - len(values) * log_weights.softmax(0)[:, 0]).abs() < 1 + 1e-9).all()


def test_smc_names_a_guide_that_it_cannot_take():
    def together(batch):
        n = batch.sentence_mask.shape[1]
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", Normal(torch.zeros(2), 1.0).to_event(1))
            flat = MultivariateNormal(torch.zeros(2 * n), torch.eye(2 * n) + 0.5)
            reshape = torch.distributions.ReshapeTransform([2 * n], [n, 2])
            pyro.sample("z", pyro.distributions.TransformedDistribution(flat, reshape))

    def z_first(batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("z", Normal(batch.x, 1.0).to_event(2))
            pyro.sample("z_t", Normal(torch.zeros(2), 1.0).to_event(1))

    batch = MODEL.collate(DOCUMENTS)
    for guide, cause in ((together, 'all sentences. "z" together'), (z_first, "and then one site")):
        assert ppl.estimate(MODEL, guide, batch).log_likelihood.isfinite().all()
        with pytest.raises(ppl.InputError, match=cause):
            ppl.estimate(MODEL, guide, batch, estimator="smc")


@pytest.mark.parametrize("guide_class", [MeanField, Structured, LowRank, Flow])
def test_smc_with_one_particle_is_that_particles_weight(make_pair, guide_class):
    """The sentences' increments add up to log p - log q of the whole, at the final latents."""
    model, _ = make_pair(conditional=True)
    guide = guide_class(model, **SMALL_GUIDE)
    shake(model, guide)
    batch = batch_of(model, ["A dog. The cat paints. Why?", "The cat."], ["A long title", "B"])
    seen = []

    def watched(batch):
        seen.append(pyro.poutine.trace(model).get_trace(batch).nodes)

    with torch.no_grad():
        (found, _), q = smc(watched, guide, batch, 1), pyro.plate("particles", 1, dim=-2)(guide)
        latents = {name: seen[-1][name]["value"] for name in ("z_t", "z")}
        q = pyro.poutine.trace(pyro.condition(q, latents)).get_trace(batch).nodes
        log_p = sum(seen[-1][n]["fn"].log_prob(seen[-1][n]["value"]) for n in [*latents, "tokens"])
        log_q = sum(q[name]["fn"].log_prob(value) for name, value in latents.items())
    torch.testing.assert_close(found.float(), (log_p - log_q)[0], atol=2e-3, rtol=0)


def test_smc_reads_each_token_once_for_each_particle(make_pair):
    model, guide = make_pair()
    batch, read = batch_of(model, ["A dog. The cat paints. Why? Her brother."]), []
    model.decoder.lm.network.register_forward_pre_hook(
        lambda _, args, kwargs: read.append(kwargs["inputs_embeds"].shape[:2].numel()),
        with_kwargs=True,
    )
    smc(model, guide, batch, 5)
    assert sum(read) == 5 * batch.tokens.shape[1]


def test_refinement_leaves_the_exact_guide_exact():
    found = ppl.estimate(MODEL, Exact(MODEL), MODEL.collate(DOCUMENTS), refine=10)
    assert found.elbo.tolist() == pytest.approx(EXACT.tolist(), abs=1e-3)


def test_one_particle_cannot_show_that_an_estimate_is_tight():
    assert ppl.estimate(MODEL, independent, MODEL.collate(DOCUMENTS), particles=1).loose.all()


def test_refinement_reaches_the_best_diagonal_normal():
    found = ppl.estimate(MODEL, independent, MODEL.collate(DOCUMENTS), particles=4000, refine=600)
    for x, exact, elbo in zip(DOCUMENTS, EXACT, found.elbo, strict=True):
        precision = MODEL.posterior(x).precision_matrix
        least = (precision.diag().log().sum() - precision.logdet()) / 2
        assert (exact - elbo).item() == pytest.approx(least.item(), abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("guide_class", [MeanField, Structured, LowRank, Flow])
@pytest.mark.parametrize("estimator", ["is", "smc"])
def test_refinement_tightens_any_guide_and_changes_no_weight(guide_class, estimator):
    guide, batch = guide_class(MODEL), MODEL.collate(DOCUMENTS[:2])
    before = snapshot(guide)
    plain, refined = (
        ppl.estimate(MODEL, guide, batch, particles=3000, estimator=estimator, refine=steps)
        for steps in (0, 40)
    )
    assert (plain.elbo + 0.3 < refined.elbo).all()
    assert (refined.elbo < EXACT[:2]).all()
    assert refined.log_likelihood.tolist() == pytest.approx(EXACT[:2].tolist(), abs=0.5)
    assert same_weights(before, snapshot(guide))
    assert all(weight.requires_grad and weight.grad is None for weight in guide.parameters())


def test_smc_plans_each_sentence_once(make_pair):
    model, guide = make_pair(shaken=True)
    batch, planned = batch_of(model, ["A dog. The cat paints. Why? Her brother. A boat."]), []
    for part in (model.planner.gru, model.transition):
        part.register_forward_pre_hook(lambda _, args: planned.append(args[0].shape[:-1].numel()))
    smc(model, guide, batch, 3, threshold=1)
    # One run of the whole model, for z_t's prior, and then a sentence of each particle at a time.
    assert [size for size in planned if size != 3] == [3 * 5]
