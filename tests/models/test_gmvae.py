import numpy as np
import pyro
import pytest
import torch
from scipy import integrate, stats
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from helpers import blobs, shake
from ppl_models.data.vectors import Rows
from ppl_models.guides import GMVAEGuide
from ppl_models.infer.traces import run_sites

GRID = np.linspace(-9, 9, 601)
FORMS = [{}, {"condition_dim": 1, "conditioning": "a"}, {"condition_dim": 1, "conditioning": "b"}]


def tiny(**form):
    """A shaken pair in one dimension, with a guide that is wider than the posterior."""
    model = ppl.GMVAE(1, z_dim=1, w_dim=1, components=3, hidden=8, **form)
    x = 3 + 2 * torch.randn(200, 1)
    model.start_from(ppl.Vectors(x, x**2 if form else None))
    guide = GMVAEGuide(model)
    shake(model.mixture, model.decoder, guide.w_encoder, guide.z_encoder)
    if model.w_prior is not None:
        shake(model.w_prior)
    with torch.no_grad():
        for encoder in (guide.w_encoder, guide.z_encoder):
            encoder.last.weight *= 0.3
            encoder.last.bias[1] = 0.4
    return model, guide, Rows(torch.tensor([[4.5]]), torch.tensor([[7.0]]) if form else None)


@torch.no_grad()
def on_the_grid(model, guide, batch):
    """log p(w), log p(z | w, y), log p(x | z), log q(w) and log q(z), from the bare networks."""
    grid = torch.tensor(GRID, dtype=torch.float32)[:, None]
    h_w, h_z = model.conditions(batch)
    loc, log_scale = (0.0, 0.0) if h_w is None else model.w_prior(h_w)[0].numpy()
    p_w = stats.norm(loc, np.exp(log_scale)).logpdf(GRID)
    heads = model.mixture(grid, h_z).view(-1, 3, 2).numpy()
    p_z = stats.norm(heads[..., :1], np.exp(heads[..., 1:])).logpdf(GRID)  # [w, y, z]
    mean, scale = model.standard.mean.item(), model.standard.scale.item()
    decoded = mean + scale * (model.decoder(grid) + model.linear(grid))[:, 0].numpy()
    p_x = stats.norm(decoded, scale * model.log_variance.exp().sqrt().item()).logpdf(4.5)
    q = [site["fn"] for site in run_sites(guide, batch).values()]
    return p_w, p_z, p_x, *(stats.norm(f.mean.item(), f.stddev.item()).logpdf(GRID) for f in q)


def over_w_and_z(values):
    return integrate.simpson(integrate.simpson(values, x=GRID), x=GRID)


@pytest.mark.parametrize("form", FORMS, ids=["plain", "a", "b"])
def test_log_p_of_x_and_both_bounds_match_quadrature(form):
    model, guide, batch = tiny(**form)
    p_w, p_z, p_x, q_w, q_z = on_the_grid(model, guide, batch)
    mixed = np.logaddexp.reduce(p_z, axis=1) - np.log(3)
    log_p, log_q = p_w[:, None] + mixed + p_x, q_w[:, None] + q_z
    elbo = over_w_and_z(np.exp(log_q) * (log_p - log_q))
    found = ppl.estimate(model, guide, batch, particles=200_000)
    assert found.log_likelihood.item() == pytest.approx(
        np.log(over_w_and_z(np.exp(log_p))), abs=0.02
    )
    assert found.elbo.item() == pytest.approx(elbo, rel=0.02)

    log_shares = p_z - (mixed + np.log(3))[:, None]
    to_each = integrate.simpson(np.exp(q_z) * (q_z - p_z), x=GRID)[..., None]
    by_component = (np.exp(log_shares) * (to_each + log_shares + np.log(3))).sum(1)
    eq_4 = over_w_and_z(np.exp(log_q) * (p_x - by_component + (p_w - q_w)[:, None]))
    many = {"num_particles": 200_000, "vectorize_particles": True, "max_plate_nesting": 1}
    assert -ppl.ELBO(**many).loss(model, guide, batch) == pytest.approx(elbo, rel=0.02)
    assert -ppl.ComponentELBO(**many).loss(model, guide, batch) == pytest.approx(eq_4, rel=0.02)
    assert eq_4 < 1.08 * elbo  # so the two are told apart


def test_it_starts_as_probabilistic_pca():
    x = (torch.randn(3000, 6) @ torch.randn(6, 6) * torch.logspace(-0.5, 1, 6) + 5).numpy()
    model = ppl.GMVAE(6, z_dim=2, components=1)
    scores = ppl.fit(model, GMVAEGuide(model), x, steps=0).evaluate(x[:50], particles=4)
    standard = (x - x.mean(0)) / x.std(0)
    wanted = PCA(2).fit(standard).score_samples(standard[:50]) - np.log(x.std(0)).sum()
    assert scores.per_document.log_likelihood.to_numpy() == pytest.approx(wanted, abs=0.01)
    assert scores.ess == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("objective", ["elbo", "components", "iwae"])
def test_it_recovers_planted_clusters(objective):
    x, labels = blobs(1500)
    model = ppl.GMVAE(8, components=4, hidden=32, w_dim=2)
    run = ppl.fit(model, GMVAEGuide(model), x[300:], steps=40, objective=objective, progress=False)
    assert adjusted_rand_score(labels[:300], run.clusters(x[:300]).argmax(1)) > 0.97
    scores = run.evaluate(x[:300], particles=2)
    rebuilt = run.reconstruct(x[:300], seed=1)
    explained = 1 - (x[:300] - rebuilt).square().sum() / (x[:300] - x[:300].mean(0)).square().sum()
    assert scores.explained_variance == pytest.approx(explained.item(), abs=0.005)
    assert scores.explained_variance > 0.9
    assert scores.components_in_use == 4
    drawn = run.sample(2000, noisy=True, seed=0)
    assert (torch.cdist(drawn, x).amin(1) < 6).float().mean() > 0.95  # the centres are 20 apart
    assert ((drawn.std(0) / x.std(0)).log().abs() < 0.2).all()


def test_the_papers_networks_learn_with_no_start():
    x, _ = blobs(600)
    sizes = {"z_dim": 4, "w_dim": 2, "components": 4, "hidden": 32, "depth": 3}
    model = ppl.GMVAE(8, preset="paper", gmvae_dropout=0.0, **sizes)
    run = ppl.fit(model, GMVAEGuide(model), x / 5, steps=250, learning_rate=1e-2, progress=False)
    assert model.p_x(torch.zeros(4)).variance.tolist() == pytest.approx([1e-4] * 8, rel=1e-4)
    assert run.evaluate(x / 5, particles=2).explained_variance > 0.9


def test_a_collapsed_gmvae_shows_as_one():
    model = ppl.GMVAE(8)
    model.linear.weight.data.zero_()
    scores = ppl.Run(model, GMVAEGuide(model)).evaluate(blobs(100)[0], particles=2)
    assert scores.explained_variance <= 0
    assert scores.components_in_use == 0


@pytest.mark.parametrize("conditioning", ["a", "b"])
def test_samples_follow_the_condition_and_only_model_b_reconstructs_by_it(conditioning):
    h = torch.randn(2000, 1)
    data = ppl.Vectors(h * torch.tensor([3.0, -3]) + torch.randn(2000, 2), h)
    sizes = {"components": 1, "hidden": 16, "w_dim": 1}
    model = ppl.GMVAE(2, condition_dim=1, conditioning=conditioning, **sizes)
    run = ppl.fit(model, GMVAEGuide(model), data, steps=200, learning_rate=1e-2, progress=False)
    assert run.sample(500, condition=[[1.0]]).mean(0).tolist() == pytest.approx([3, -3], abs=0.6)
    one, other = (
        run.reconstruct(ppl.Vectors([[0.0, 0]], [[value]]), output="mean") for value in (-1, 1)
    )
    assert ((one - other).norm() > 1) if conditioning == "b" else torch.equal(one, other)
    with pytest.raises(ppl.InputError, match="These have 2 dimensions and no condition"):
        run.reconstruct([[0.0, 0]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS, ids=["plain", "a", "b"])
@pytest.mark.parametrize("preset", ["pca", "paper"])
def test_its_guide_passes_the_check_and_trains_under_stock_svi(form, preset):
    x, _ = blobs(200)
    data = ppl.Vectors(x, x[:, :1] if form else None)
    model = ppl.GMVAE(8, preset=preset, hidden=16, z_dim=3, **form)
    model.start_from(data)
    guide, batch = GMVAEGuide(model), next(model.batches(data))
    assert ppl.check_guide(model, guide, batch[:4]).closed_form == {"w": True, "z": False}
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.TraceMeanField_ELBO())
    losses = [svi.step(batch) for _ in range(30)]
    assert sum(losses[-5:]) < sum(losses[:5])


def test_constant_columns_and_fewer_vectors_than_components():
    x = torch.cat([torch.randn(5, 2), torch.ones(5, 3)], 1)
    model = ppl.GMVAE(5)
    run = ppl.fit(model, GMVAEGuide(model), x, steps=2, progress=False)
    assert np.isfinite(run.evaluate(x).log_likelihood)
    assert run.evaluate(x[:1]).explained_variance is None
