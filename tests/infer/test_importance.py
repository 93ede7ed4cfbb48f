import math

import numpy as np
import pyro
import pytest
import torch
from pyro.distributions import Normal
from scipy import stats

import ppl_models as ppl
from helpers import batch_of, shake
from ppl_models.infer.importance import importance_weights, log_mean
from ppl_models.infer.smc import smc
from ppl_models.infer.traces import guide_moments

X = torch.tensor([0.3, -2.0, 4.0])


def toy_model(x):
    with pyro.plate("documents", len(x)):
        pyro.sample("x", Normal(pyro.sample("z", Normal(0.0, 1.0)), 1.0), obs=x)


def toy_guide(scale):
    def guide(x):
        with pyro.plate("documents", len(x)):
            pyro.sample("z", Normal(x / 2, scale))

    return guide


@pytest.mark.parametrize(("particles", "chunk"), [(1, 1), (7, 3), (4, 100)])
def test_the_exact_posterior_gives_each_document_its_exact_likelihood(particles, chunk):
    log_weights, kl, _ = importance_weights(toy_model, toy_guide(0.5**0.5), X, particles, chunk)
    exact = stats.norm(0, 2**0.5).logpdf(X)
    assert log_weights.numpy() == pytest.approx(np.tile(exact, (particles, 1)), abs=1e-5)
    assert kl["z"].numpy() == pytest.approx((X**2 / 8 + math.log(2) / 2 - 0.25).numpy())


def test_another_guide_converges_to_it_from_an_elbo_below():
    log_weights, *_ = importance_weights(toy_model, toy_guide(1.0), X, 50_000, 7000)
    exact, gap = stats.norm(0, 2**0.5).logpdf(X), 0.5 - math.log(2) / 2  # KL(q, posterior)
    assert log_mean(log_weights).numpy() == pytest.approx(exact, abs=0.01)
    assert log_weights.mean(0).numpy() == pytest.approx(exact - gap, abs=0.015)


@torch.no_grad()
def test_the_text_models_likelihood_matches_quadrature(make_pair):
    model, guide = make_pair(global_dim=1, local_dim=1)
    shake(model)
    model.decoder.topics.words.weight *= 2
    text = "A dog. The cat."
    # p(x) = sum over a grid of (z_t, z_1, z_2) of p(z_t) p(z_1 | z_t) p(z_2 | z_1, z_t) p(x | z)
    grid = torch.linspace(-7, 7, 36)
    z = torch.cartesian_prod(grid, grid)[..., None]
    batch = batch_of(model, [text])
    terms = []
    for z_t in grid:
        context = z_t.expand(len(z), 1)
        plans = model.planner(context[:, None], z[:, None])
        likelihood = model.likelihood(batch, plans).log_prob(batch.tokens)[:, 0]
        first = model.transition(0 * context, context).log_prob(z[:, 0])
        second = model.transition(z[:, 0], context).log_prob(z[:, 1])
        terms.append(stats.norm.logpdf(z_t) + first + second + likelihood)
    exact = torch.cat(terms).logsumexp(0).item() + 3 * math.log(0.4)
    run = ppl.Run(model, guide)
    for estimator, particles in {"is": 200_000, "smc": 8000}.items():
        scores = run.evaluate([text], particles=particles, estimator=estimator)
        assert scores.log_likelihood == pytest.approx(exact, abs=0.06)
        assert scores.elbo < exact - 0.5
        refined = run.evaluate([text], particles=8000, estimator=estimator, refine=30)
        assert refined.log_likelihood == pytest.approx(exact, abs=0.1)
        assert scores.elbo < refined.elbo < exact
    scores = run.evaluate([text], particles=3000, temperatures=2)
    assert scores.estimator == "ais"
    assert abs(scores.log_likelihood - exact) < 3.5 * scores.log_likelihood_se < 0.2
    plain = run.evaluate([text], particles=200_000, estimator="is")
    assert scores.elbo == pytest.approx(plain.elbo, abs=0.9)  # the first has an error of 0.3
    # Whether it resamples or not.
    for threshold in (0, 1):
        found, _ = smc(model, guide, batch, 8000, threshold)
        assert found.item() == pytest.approx(exact, abs=0.06)


def test_the_decoders_load_does_not_grow_with_the_particles(make_pair):
    model, guide = make_pair(plan_enters="everywhere")
    rows = []
    model.decoder.lm.network.register_forward_pre_hook(
        lambda _, args, kwargs: rows.append(len(kwargs["inputs_embeds"])), with_kwargs=True
    )
    largest = []
    for particles in (100, 1000):
        rows.clear()
        ppl.Run(model, guide).evaluate(["~" * 50], particles=particles, estimator="is")
        assert sum(rows) == particles
        largest.append(max(rows))
    assert largest[0] == largest[1] < 100


def test_moments_of_a_dependent_site_and_of_one_that_is_not_normal():
    def guide(x):
        with pyro.plate("documents", len(x)):
            a = pyro.sample("a", pyro.distributions.Laplace(x, 1.0))
            pyro.sample("b", Normal(2 * a, 3.0))

    moments = guide_moments(guide, X, 50_000, vectorized=True)
    for site, mean, scale in (("a", X, 2**0.5), ("b", 2 * X, 17**0.5)):
        assert moments[site].mean.numpy() == pytest.approx(mean.numpy(), abs=0.05)
        assert moments[site].scale.numpy() == pytest.approx(np.full(3, scale), rel=0.02)
