"""Each guide, trained on the linear-Gaussian model, against the best that its family can do."""

import pyro
import pytest
import torch
from pyro.distributions import Normal

import ppl_models as ppl
from ppl_models.guides import Amortized, Flow, Iterative, LowRank, MeanField, Structured, TopDown


def nats_below_exact(model, guide_class, steps, sentences=(2, 8)):
    """On new documents, which are returned too."""
    guide, test = guide_class(model), model.sample(200, sentences, seed=1)
    run = ppl.fit(model, guide, model.sample(8000, sentences), steps=steps, progress=False)
    scores = run.evaluate(test, particles=64)
    return (scores.exact - scores.elbo) / len(test), test


def least_gap(model, documents, block):
    """The least KL to the posterior of any guide that is independent across blocks of this size."""
    gaps = []
    for x in documents:
        precision = model.posterior(x).precision_matrix
        blocks = [precision[i : i + block, i : i + block] for i in range(0, len(precision), block)]
        gaps.append((sum(map(torch.logdet, blocks)) - precision.logdet()) / 2)
    return torch.stack(gaps).mean().item()


def test_structured_comes_within_a_tenth_of_a_nat_where_mean_field_cannot():
    model = ppl.LinearGaussian()
    assert 0 < nats_below_exact(model, Structured, 600)[0] < 0.1
    assert least_gap(model, model.sample(200, seed=1), block=1) > 1


def test_mean_field_reaches_the_best_diagonal_normal():
    """With one sentence, since its q(z_i) reads no other."""
    model = ppl.LinearGaussian()
    gap, documents = nats_below_exact(model, MeanField, 200, sentences=(1, 1))
    assert gap == pytest.approx(least_gap(model, documents, block=1), abs=0.05)
    assert nats_below_exact(model, MeanField, 0, sentences=(1, 1))[0] > gap + 1


def test_top_down_is_exact_for_one_sentence_where_no_diagonal_normal_is():
    """The posterior is then p(z_t | x) p(z_1 | z_t, x), which is the guide's own form."""
    model = ppl.LinearGaussian()
    gap, documents = nats_below_exact(model, TopDown, 300, sentences=(1, 1))
    assert 0 < gap < 0.03 < 0.2 < least_gap(model, documents, block=1)


def test_top_down_lies_between_its_familys_limit_and_mean_field_on_a_chain():
    """Its z_i are independent given z_t, which the posterior's are not."""
    model = ppl.LinearGaussian()
    gap, documents = nats_below_exact(model, TopDown, 400, sentences=(3, 3))
    given_z_t = model.posterior(documents[0]).precision_matrix[2:, 2:]
    limit = (given_z_t.diagonal().log().sum() - given_z_t.logdet()) / 2
    assert limit < gap < nats_below_exact(model, MeanField, 400, sentences=(3, 3))[0] - 0.5


@pytest.mark.parametrize("guide_class", [LowRank, Flow])
def test_correlated_guides_beat_every_diagonal_one_on_a_dense_model(guide_class):
    model = ppl.LinearGaussian(dense=True)
    gap, documents = nats_below_exact(model, guide_class, 300, sentences=(1, 1))
    assert least_gap(model, documents, block=2) - 0.02 < gap < least_gap(model, documents, block=1)


def test_iterative_nears_the_limit_of_its_family_where_its_encoder_alone_cannot():
    """Its encoder reads one sentence for each z_i. The gradient brings in the neighbours."""
    model = ppl.LinearGaussian()
    gap, documents = nats_below_exact(model, Iterative, 300, sentences=(3, 3))
    given_z_t = model.posterior(documents[0]).precision_matrix[2:, 2:]
    limit = (given_z_t.diagonal().log().sum() - given_z_t.logdet()) / 2
    alone, _ = nats_below_exact(model, Amortized, 300, sentences=(3, 3))
    assert limit < gap < (limit + alone) / 2 - 0.1


def test_iterative_needs_no_encoder(tmp_path):
    """For x ~ N(z, 0.1^2), the posterior's mean is one natural step from any other point."""

    class Noisy(torch.nn.Module):
        def collate(self, documents):
            return torch.tensor(documents)

        def forward(self, x):
            with pyro.plate("documents", len(x)):
                pyro.sample("x", Normal(pyro.sample("z", Normal(0.0, 1.0)), 0.1), obs=x)

    model, data = Noisy(), torch.randn(500).tolist()
    guide = Iterative(model, steps=3)
    run = ppl.fit(model, guide, data, steps=400, out=tmp_path / "run", progress=False)
    for each in (run, ppl.load(tmp_path / "run", model=Noisy)):
        z = each.posterior([-2.0, 0.5])["z"]
        assert z.mean.flatten().tolist() == pytest.approx([-2 / 1.01, 0.5 / 1.01], abs=0.05)
        assert z.scale.flatten().tolist() == pytest.approx([101**-0.5] * 2, rel=0.15)
