"""Each diagnostic, on the linear-Gaussian model or a guide whose answer is known."""

import math

import numpy as np
import pyro
import pytest
import torch
from pyro.distributions import Normal
from torch.distributions import MultivariateNormal, kl_divergence

import ppl_models as ppl
from helpers import blobs, stories
from ppl_models import analysis
from ppl_models.guides import Exact, Flow, GMVAEGuide, MeanField
from ppl_models.models.norbert.batch import MaskedGroup

MODEL = ppl.LinearGaussian()
DIM, QUIET = MODEL.local_dim, {"progress": False}
EXACT = ppl.Run(MODEL, Exact(MODEL))


def prior_as_guide(model):
    return pyro.poutine.block(model, hide=["x", "tokens"])


def covariances(sentences):
    """Of (z_t, z_1, ...), under the prior and under any document's posterior."""
    posterior = MODEL.posterior(torch.zeros(sentences, DIM))
    return MODEL._joint(sentences)[0], posterior.covariance_matrix


def entropy(covariance, *blocks):
    at = [DIM * block + d for block in blocks for d in range(DIM)]
    return covariance[at][:, at].logdet().item() / 2


def near(mean, wanted):
    return abs(mean.value - wanted) < 3.5 * mean.se + 0.01 and mean.se < 0.1 * abs(wanted) + 0.02


def test_collapse_under_the_exact_posterior():
    documents, (prior, posterior) = MODEL.sample(600, sentences=(3, 3)), covariances(3)
    found = analysis.collapse(EXACT, documents, decoded=600, **QUIET)
    # Over the model's own documents, a mean KL is a mutual information.
    global_, whole = (entropy(prior, *at) - entropy(posterior, *at) for at in ([0], range(4)))
    assert near(found.z_t.kl, global_) and near(found.rate, whole)
    assert found.z_t.information == pytest.approx(global_, abs=0.1)
    assert found.z_t.ceiling == pytest.approx(math.log(600))
    each = (prior.diagonal() / posterior.diagonal()).log() / 2
    assert found.z_t.kl_by_dimension.tolist() == pytest.approx(each[:DIM].tolist(), abs=0.06)
    assert found.z.kl_by_dimension.sum() == pytest.approx(found.z.kl.value, abs=0.05)
    first = [entropy(each, 0, 1) - entropy(each, 0) for each in (prior, posterior)]
    assert found.by_position.kl[0] == pytest.approx(first[0] - first[1], abs=0.1)
    assert found.by_position.kl.sum() == pytest.approx(found.z.kl.value)
    assert near(found.distortion, 3 * DIM * math.log(2 * math.pi * math.e * MODEL.noise**2) / 2)
    # x depends on z_t through the z_i alone. Another document's z is an independent draw.
    reading = MODEL._joint(3)[1]
    assert found.z_t.shuffle_cost.value == 0
    assert near(found.z.shuffle_cost, (reading @ prior @ reading.T).trace() / MODEL.noise**2)
    assert (found.z_t.active, found.z.active, found.collapsed) == (DIM, DIM, False)
    assert found.verdict.startswith("Partly. z_t holds")


def test_the_prior_as_a_guide_is_collapsed(make_pair):
    model, _ = make_pair()
    found = analysis.collapse(ppl.Run(model, prior_as_guide(model)), stories(12), **QUIET)
    assert (found.rate.value, found.z_t.active, found.z_t.information) == pytest.approx((0, 0, 0))
    assert found.collapsed and found.verdict.startswith("Yes.")


def test_the_rate_and_the_gain_are_those_of_evaluate(make_pair):
    run, lm, texts = ppl.Run(*make_pair(shaken=True)), ppl.Run(*make_pair(ppl.LM)), stories(20)
    found = analysis.collapse(run, texts, lm=lm, **QUIET)
    ours, theirs = (
        each.evaluate(texts, particles=64, estimator="is", **QUIET) for each in (run, lm)
    )
    assert found.z_t.kl.value == pytest.approx(ours.kl_global / 20, rel=1e-3)
    assert found.z.kl.value == pytest.approx(ours.kl_local / 20, rel=0.03)
    assert found.gain.value == pytest.approx(-found.distortion.value - theirs.log_likelihood / 20)
    assert found.distortion.value == pytest.approx(-ours.reconstruction / 20, rel=0.05)  # one draw
    assert found.gain_per_nat == pytest.approx(found.gain.value / found.rate.value)
    with pytest.raises(ppl.InputError, match="run of the plain decoder"):
        analysis.collapse(run, texts, lm=run)


def test_information_stops_at_its_ceiling_and_a_flow_has_a_rate():
    def sharp(batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", Normal(batch.x[:, 0], 1e-3).to_event(1))
            pyro.sample("z", Normal(batch.x, 1e-3).to_event(2))

    documents = MODEL.sample(30, sentences=(2, 2))
    found = analysis.collapse(ppl.Run(MODEL, sharp), documents, **QUIET)
    assert (found.z_t.information, found.z.information) == pytest.approx(np.log([30, 60]))
    flow = ppl.Run(MODEL, Flow(MODEL))
    scores = flow.evaluate(documents, particles=500, **QUIET)
    rate = analysis.collapse(flow, documents, **QUIET).rate.value
    assert rate == pytest.approx((scores.kl_global + scores.kl_local) / 30, rel=0.05)


def test_a_mean_field_guides_gap_splits_at_the_best_diagonal_normal():
    documents, run = MODEL.sample(40, sentences=(3, 3)), ppl.Run(MODEL, MeanField(MODEL))
    found = analysis.guide_quality(run, documents, particles=200, refine=300, **QUIET)
    exact = MultivariateNormal(torch.zeros(4 * DIM).double(), covariances(3)[1])
    best = MultivariateNormal(exact.loc, precision_matrix=exact.precision_matrix.diagonal().diag())
    assert found.approximation.value == pytest.approx(kl_divergence(best, exact).item(), abs=0.15)
    assert found.gap.value == pytest.approx(found.amortisation.value + found.approximation.value)
    assert "amortisation" in found.verdict
    perfect = analysis.guide_quality(EXACT, documents[:4], refine=1, **QUIET)
    assert perfect.gap.value == pytest.approx(0, abs=1e-3)
    assert perfect.per_document.ess.tolist() == pytest.approx([32] * 4, abs=0.01)


def test_dependence_finds_the_conditional_mutual_informations():
    found = analysis.dependence(EXACT.posterior(MODEL.sample(1500, sentences=(2, 2)), draws=2))

    def given(*blocks):
        return entropy(prior := covariances(2)[0], 2, *blocks) - entropy(prior, *blocks)

    assert near(found.z_t, given(1) - given(0, 1))
    assert near(found.previous, given(0) - given(0, 1))
    assert near(found.z_t_alone, given() - given(0))
    assert near(found.previous_alone, given() - given(1))


def test_dependence_finds_no_link_where_there_is_none():
    model = ppl.LinearGaussian()
    model.A.zero_()
    found = analysis.dependence(ppl.Run(model, Exact(model)).posterior(model.sample(200)))
    assert abs(found.previous.value) < 0.02 < 0.2 < found.previous_alone.value
    assert "which adds nothing clear" in found.verdict


def test_copies_of_a_text_do_not_give_each_other_away(make_pair):
    run, texts = ppl.Run(*make_pair(shaken=True)), stories(31)
    assert analysis.dependence(run.posterior(texts * 2)).documents == sum(
        text.count(".") > 1 for text in texts
    )


def test_few_documents_never_show_a_good_posterior_as_collapsed():
    for seed in range(8):
        found = analysis.collapse(EXACT, MODEL.sample(2, seed=seed), seed=seed, **QUIET)
        assert found.verdict.startswith(("Partly.", "Unclear."))


def test_surprise_finds_a_planted_sentence_and_does_not_grow_with_length():
    documents = MODEL.sample(60, sentences=(6, 6))
    planted = [torch.cat([x[:3], x[3:4] + 8, x[4:]]) for x in documents]
    plain, odd = (analysis.surprise(EXACT, each) for each in (documents, planted))
    most = odd.sentences.surprise.to_numpy().reshape(60, 6).argmax(1)
    assert np.isin(most, [3, 4]).mean() > 0.95  # the step away, or the one back
    assert (plain.coherence > odd.coherence).all()
    kl = EXACT.evaluate(documents, particles=128, **QUIET).kl_local
    assert plain.sentences.surprise.sum() == pytest.approx(kl, rel=0.02)
    longer = analysis.surprise(EXACT, MODEL.sample(60, sentences=(18, 18)))
    assert longer.coherence.mean() == pytest.approx(plain.coherence.mean(), rel=0.2)


@pytest.mark.filterwarnings("ignore:The least populated")
def test_a_field_is_predicted_only_if_the_latents_hold_it(make_pair):
    model, _ = make_pair()

    def guide(batch):  # z_t knows each document's kind
        kinds = torch.tensor([[float(each["kind"])] for each in batch.fields])
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", Normal(kinds.expand(-1, model.global_dim), 0.1).to_event(1))
            shape = (*batch.sentence_mask.shape, model.local_dim)
            pyro.sample("z", Normal(torch.zeros(shape), 1.0).to_event(2))

    corpus, noise = ppl.Corpus(stories(90)), np.random.default_rng(0).integers(3, size=90)
    for at, document in enumerate(corpus):
        document.fields.update(kind=at // 30, noise=noise[at])
    posterior = ppl.Run(model, guide).posterior(corpus)
    found = analysis.probe(posterior, "kind")
    assert (found.accuracy.value, found.commonest.value) == pytest.approx((1, 1 / 3))
    assert analysis.probe(posterior, "noise").accuracy.value < 0.5
    table = analysis.nearest(posterior, 70, n=29).table
    assert table.row.iloc[0] == 70 and sorted(table.row) == list(range(60, 90))
    with pytest.raises(ppl.InputError, match="they have: kind, noise"):
        analysis.probe(posterior, "topic")


def test_components_have_their_own_tokens_and_odd_rare_ones_get_more_noise():
    x, labels = blobs(2000)
    model = ppl.GMVAE(8, z_dim=3, components=4, hidden=8)
    run = ppl.fit(model, GMVAEGuide(model), x, steps=5, **QUIET)
    found = analysis.components(run, x, tokens=[f"blob{each}" for each in labels])
    assert sorted(found.components.typical) == ["blob0", "blob1", "blob2", "blob3"]
    shares = labels.bincount().sort(descending=True).values / 2000
    assert found.components.share.tolist() == pytest.approx(shares.tolist(), abs=0.01)
    mean_noise = np.average(found.tokens.noise, weights=found.tokens["count"])
    assert mean_noise == pytest.approx(1 - found.explained_variance, rel=0.05)
    ranks = np.random.default_rng(0).zipf(1.5, 2000).clip(max=60)
    odd = x + torch.randn_like(x) * torch.tensor(ranks % 60 / 10).float()[:, None]
    assert analysis.components(run, odd, tokens=ranks).rarity.low > 0.5
    unrelated = np.random.default_rng(0).zipf(1.25, 20_000)
    alike = analysis.components(run, blobs(20_000)[0], tokens=unrelated).rarity
    assert -0.06 < alike.low < 0 < alike.high < 0.06


@pytest.mark.parametrize("layer", [1, "states", "contexts"])
def test_each_of_a_layers_vectors_has_its_own_token(bert, layer):
    texts = stories(6)
    model = ppl.NoRBERT(bert) if layer == 1 else ppl.Seq2Seq(texts, layer=layer, lstm_width=8)

    def by_token(groups):
        batches, seen = [model.collate(MaskedGroup(each, "low", 0)) for each in groups], []
        model.layer_inputs(batches, seen.append)
        tokens, x = torch.cat([*map(model.layer_tokens, batches)]), torch.cat([e.x for e in seen])
        return torch.zeros(int(tokens.max()) + 1, x.shape[1]).index_add(0, tokens, x)

    corpus = ppl.Corpus(texts)
    together, alone = by_token([corpus]), by_token([[each] for each in corpus])
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)
