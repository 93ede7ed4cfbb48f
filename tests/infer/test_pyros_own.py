"""Pyro's own inference, on a fixed batch."""

import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import ppl_models as ppl
from helpers import batch_of

MODEL = ppl.LinearGaussian(dim=1)
(X,) = MODEL.sample(1, sentences=(3, 3))
POSTERIOR = MODEL.posterior(X)


def joined(latents):
    return torch.cat([latents["z_t"].flatten(-2), latents["z"].flatten(-3)], -1).double()


def nuts(model, batch, draws, depth):
    sampler = MCMC(NUTS(model, max_tree_depth=depth), draws, draws // 2, disable_progbar=True)
    sampler.run(batch)
    return sampler.get_samples()


def test_nuts_finds_the_exact_posterior():
    draws = joined(nuts(MODEL, MODEL.collate([X]), 300, depth=4))
    assert ((draws.mean(0) - POSTERIOR.mean).abs() < 0.3 * POSTERIOR.stddev).all()
    torch.testing.assert_close(draws.std(0), POSTERIOR.stddev, atol=0, rtol=0.2)


def test_autonormal_finds_the_exact_means_and_scores_the_batch():
    guide, batch = AutoNormal(MODEL, init_scale=0.5), MODEL.collate([X])
    adam = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985})
    svi = SVI(MODEL, guide, adam, Trace_ELBO(32, max_plate_nesting=1, vectorize_particles=True))
    for _ in range(250):
        svi.step(batch)
    torch.testing.assert_close(joined(guide.median()), POSTERIOR.mean, atol=0.08, rtol=0)
    precision = POSTERIOR.precision_matrix
    best = MODEL.log_likelihood([X]) - (precision.diag().log().sum() - precision.logdet()) / 2
    found = ppl.estimate(MODEL, guide, batch, particles=20_000)
    assert found.elbo.item() == pytest.approx(best.item(), abs=0.05)


def test_both_run_on_the_text_model(make_pair):
    model, _ = make_pair(shaken=True)
    batch = batch_of(model.requires_grad_(False), ["A dog. The cat paints.", "Why?"])
    guide = AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    losses = [svi.step(batch) for _ in range(40)]
    assert sum(losses[-10:]) / 10 < sum(losses[:3]) / 3 - 5
    draws = nuts(model, batch, 10, depth=2)
    assert draws["z"].shape == (10, 2, 2, model.local_dim)
    assert (draws["z_t"].std(0) > 0).all()
