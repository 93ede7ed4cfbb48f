import math

import pyro
import pytest
import torch
from pyro.distributions import Laplace, Normal
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import ppl_models as ppl
from helpers import batch_of

TEXTS = ["A dog finds a boat. The cat paints. Why?", "The cat."]


def guides(mean_field):
    def z_t():
        return pyro.sample("z_t", Normal(torch.full([3], 0.7), 0.6).to_event(1))

    def chain(batch):
        def step(previous, context):
            return Normal(0.9 * previous + context[..., :2], 0.5).to_event(1)

        with pyro.plate("documents", len(batch)):
            context = z_t().unsqueeze(-2)
            pyro.sample("z", ppl.MarkovChain(step, torch.zeros(2), context, batch.sentence_mask))

    def ignores_padding(batch):
        with pyro.plate("documents", len(batch)):
            z_t()
            pyro.sample("z", Normal(torch.ones(3, 2), 0.4).to_event(2))

    def laplace(batch):
        with pyro.plate("documents", len(batch)):
            z_t()
            pyro.sample(
                "z", ppl.Padded(Laplace(torch.ones(2), 0.4).to_event(1), batch.sentence_mask)
            )

    def backwards(batch):
        with pyro.plate("documents", len(batch)):
            z = pyro.sample("z", Normal(torch.zeros(3, 2), 1.0).to_event(2))
            pyro.sample("z_t", Normal(z[..., 0], 0.3).to_event(1))

    return {"mean_field": mean_field} | {
        f.__name__: f for f in (chain, ignores_padding, laplace, backwards)
    }


@pytest.mark.parametrize("name", guides(None))
@pytest.mark.parametrize("model_class", [ppl.HTHVAE, ppl.HTVAE])
@torch.no_grad()
def test_agrees_with_trace_elbo_in_expectation(make_pair, model_class, name):
    model, mean_field = make_pair(model_class, shaken=True)
    guide, batch = guides(mean_field)[name], batch_of(model, TEXTS)
    options = {"num_particles": 300, "vectorize_particles": True, "max_plate_nesting": 1}
    gaps = []
    for seed in range(8):  # the same draws on both sides, so that only the KL's estimates differ
        losses = []
        for elbo in (ppl.ELBO(**options), Trace_ELBO(**options)):
            pyro.set_rng_seed(seed)
            losses.append(elbo.loss(model, guide, batch))
        gaps.append(losses[0] - losses[1])
    gaps = torch.tensor(gaps)
    assert gaps.mean().abs() < 4 * gaps.std() / math.sqrt(len(gaps)) + 1e-3
    assert gaps.std() < 0.5
    assert (gaps.std() < 1e-3) == (name == "backwards")  # the one with no closed form at all


@torch.no_grad()
def test_kl_is_equation_12_written_out(make_pair):
    model, guide = make_pair(shaken=True)
    batch, elbo = batch_of(model, TEXTS), ppl.ELBO()
    pyro.set_rng_seed(3)
    q = pyro.poutine.trace(guide).get_trace(batch).nodes
    pyro.set_rng_seed(3)
    elbo.loss(model, guide, batch)

    def kl(m1, s1, m2, s2):
        return ((s2 / s1).log() + (s1**2 + (m1 - m2) ** 2) / (2 * s2**2) - 0.5).sum().item()

    for d, sentences in enumerate([3, 1]):
        z_t, previous, local = q["z_t"]["value"][d], torch.zeros(2), 0
        for i in range(sentences):
            p = model.transition(previous, z_t)
            local += kl(q["z"]["fn"].mean[d, i], q["z"]["fn"].stddev[d, i], p.mean, p.stddev)
            previous = q["z"]["value"][d, i]
        whole = kl(q["z_t"]["fn"].mean[d], q["z_t"]["fn"].stddev[d], 0, torch.tensor(1.0))
        assert elbo.terms.kl["z"][d].item() == pytest.approx(local, rel=1e-4)
        assert elbo.terms.kl["z_t"][d].item() == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_beta_weighs_only_the_kl_in_stock_svi(make_pair, beta):
    model, guide = make_pair(shaken=True)
    elbo = ppl.ELBO(beta=beta)
    loss = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), elbo).step(batch_of(model, TEXTS))
    kl = sum(elbo.terms.kl.values()).sum()
    assert kl > 1
    assert loss == pytest.approx((beta * kl - elbo.terms.reconstruction.sum()).item(), rel=1e-5)


def test_an_autoguide_gets_trace_elbos_value(make_pair):
    model, _ = make_pair(shaken=True)
    guide, batch = AutoNormal(model), batch_of(model, TEXTS)
    guide(batch)
    losses = []
    for elbo in (ppl.ELBO(), Trace_ELBO()):
        pyro.set_rng_seed(0)
        losses.append(elbo.loss(model, guide, batch))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
