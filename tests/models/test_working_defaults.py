"""What makes each model of the two papers work as it comes."""

import warnings
from unittest import mock

import numpy as np
import pyro
import pytest
import torch
from pyro.distributions import Normal
from scipy.stats import multivariate_normal
from sklearn.metrics import roc_auc_score
from torch import nn

import ppl_models as ppl
from helpers import (
    SMALL,
    SMALL_GUIDE,
    batch_of,
    blobs,
    planted,
    planted_tokenizer,
    save_masked_lm,
    save_network,
    shake,
    stories,
)
from ppl_models.guides import DocumentGuide, GMVAEGuide, MeanField
from ppl_models.models.baselines.hvae import FreeBitsByLength
from ppl_models.models.norbert.batch import MaskedGroup
from ppl_models.text.decoders.output_table import _GAIN, OutputTable
from ppl_models.text.encoders.summary import SummaryTransformer
from ppl_models.text.layers import principal_map

QUIET = {"progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_papers_first_stage_has_the_decoders_own_term(make_pair):
    model, _ = make_pair(preset="paper", shaken=True)
    decoder, plan, state = model.decoder, torch.randn(1, 8), torch.randn(1, 32)
    table = OutputTable(decoder.lm, decoder.planning.to_output, np.arange(decoder.vocabulary) + 1.0)
    planned = decoder.with_plan(state, plan, torch.zeros(1))[0]
    wanted = (decoder.word_logits(planned, plan) - decoder.word_logits(state, plan)).log_softmax(-1)
    found = table.tilts(plan, table.rows) / _GAIN
    torch.testing.assert_close(found.log_softmax(-1), wanted, atol=1e-5, rtol=0)


def test_a_transformer_that_starts_as_a_bag_can_skip_its_layers():
    reader, items = SummaryTransformer(8, 2), torch.randn(3, 5, 8)
    mask = torch.arange(5) < torch.tensor([[5], [2], [1]])
    reader.start_as_bag()
    wanted = reader.in_context(items, mask)
    with reader.skipping_idle_layers():
        torch.testing.assert_close(reader.in_context(items, mask), wanted)
        reader(items, mask).square().sum().backward()
    assert reader.layers[1].linear2.weight.grad is None
    shake(reader)
    wanted = reader(items, mask)
    with reader.skipping_idle_layers():  # it is a bag no more
        torch.testing.assert_close(reader(items, mask), wanted)


def test_the_papers_networks_learn_planted_topics_with_no_new_weight(tmp_path):
    decoder, (texts, _) = save_network(tmp_path, "gpt2", planted_tokenizer()), planted(200)
    model = ppl.HTHVAE(decoder, preset="paper", **SMALL)
    names, guide = set(model.state_dict()), MeanField(model, **SMALL_GUIDE)
    run = ppl.fit(model, guide, texts, topic_steps=100, steps=0, **QUIET)
    last = [record for record in run.history if record["stage"] == "topics"][-1]
    assert last["kl_global"] + last["kl_local"] > 0.8  # the topic is worth log 3
    assert set(model.state_dict()) == names
    assert not any("topics" in name for name in names)
    model = ppl.HTHVAE(decoder, preset="paper", **SMALL)
    plain = ppl.fit(model, MeanField(model, **SMALL_GUIDE), texts, topic_steps=0, steps=2, **QUIET)
    assert {record["stage"] for record in plain.history} == {"decoder"}
    assert plain.history[1]["beta_local"] == 0


def test_the_papers_networks_know_where_sentences_end_after_one_step(decoder):
    model, texts = ppl.HTHVAE(decoder, preset="paper", **SMALL), stories(60)
    ppl.fit(model, MeanField(model, **SMALL_GUIDE), texts[:40], topic_steps=2, steps=1, **QUIET)
    batch, logits = batch_of(model, texts[40:]), []
    head = model.decoder.planning.marker_logit
    with head.register_forward_hook(lambda *call: logits.append(call[-1][..., 0])):
        pyro.poutine.trace(model).get_trace(batch).log_prob_sum()
    is_marker = batch.tokens == model.decoder.marker
    before_the_end = (batch.tokens == model.decoder.tokenizer.end).cumsum(1) == 0
    assert roc_auc_score(is_marker[before_the_end], logits[0].detach()[before_the_end]) > 0.9


def test_a_head_starts_as_the_principal_components():
    x, head = blobs(500)[0], ppl.GaussianHead(8, 3)
    head.start_as(*principal_map(x, 3), scale=0.3)
    loc, scale = head(x)
    first = torch.linalg.eigh(x.T.cov()).eigenvectors[:, -1]
    torch.testing.assert_close(loc.T.cov(correction=0), torch.eye(3), atol=1e-3, rtol=0)
    assert torch.stack([loc[:, 0], x @ first]).corrcoef()[0, 1].abs() > 0.999
    assert scale.detach().numpy() == pytest.approx(0.3, abs=1e-3)


@pytest.mark.parametrize("model_class", [ppl.HVAE, ppl.ARAE])
def test_a_shortlist_leaves_every_token_a_probability(decoder, model_class, tmp_path):
    model, texts = model_class(decoder, lstm_width=8, common_tokens=20), stories(20)
    guide = DocumentGuide(model, **SMALL_GUIDE) if model_class is ppl.HVAE else None
    run = ppl.fit(model, guide, texts, steps=2, valid_size=0, out=tmp_path, **QUIET)
    words, plan = model.decoder, torch.randn(1, model.decoder.lstm.input_size - 8)
    log_probs = words.next_log_probs(torch.tensor([[words.tokenizer.start]]), plan, None)[0][0]
    assert len(words.embedding.weight) == 20 < len(log_probs)
    assert log_probs.logsumexp(0).item() == pytest.approx(0, abs=1e-5)
    for text in ("The", "\u00e9"):  # a common token, and one that training never saw
        batch = batch_of(model, [text])
        scored = model.likelihood(batch, plan[None]).token_log_probs(batch.tokens)[0, 0]
        assert scored.item() == pytest.approx(log_probs[batch.tokens[0, 0]].item(), abs=1e-5)
    assert words.shortlist.rows[batch_of(model, ["The cat."]).tokens[0, -2]] > 0
    assert ppl.load(tmp_path).embed(texts) == pytest.approx(run.embed(texts))


def test_each_cycle_begins_as_an_autoencoder(decoder):
    model, settings = ppl.Optimus(decoder), {"kl_cycles": 2, "topic_steps": 0, "valid_size": 0}
    guide = DocumentGuide(model, encoder="cnn", encoder_width=8)
    run = ppl.fit(model, guide, stories(8), steps=16, **settings, **QUIET)
    betas = [record["beta_global"] for record in run.history]
    assert betas == [0, 0, 0, 0, 0, 0.5, 1, 1] * 2


def test_the_floor_of_hvaes_kl_grows_with_the_text(decoder):
    model = ppl.HVAE(decoder, lstm_width=8)
    guide, batch = DocumentGuide(model, **SMALL_GUIDE), batch_of(model, ["A", stories(9)[3] * 3])
    shake(guide)
    for per_token in (1e-6, 0.5, 1000):
        (elbo := FreeBitsByLength(per_token)).loss(model, guide, batch)
        tokens = torch.tensor([*map(model.token_count, batch.documents)])
        cost = sum(elbo.terms.kl.values()).maximum((per_token * tokens).clamp(max=32))
        torch.testing.assert_close(elbo.objective, elbo.terms.reconstruction - cost)


@pytest.mark.parametrize("model_class", [ppl.Optimus, ppl.HVAE])
def test_a_baseline_is_encoded_and_analysed(decoder, model_class, tmp_path):
    model, texts = model_class(decoder, global_dim=2), stories(12)
    run = ppl.Run(model, DocumentGuide(model, encoder="cnn", **SMALL_GUIDE))
    shake(run.guide)
    run.encode(texts, tmp_path / "a.h5", **QUIET)
    assert run.embed(texts) == pytest.approx(run.posterior(texts)[model.code_site].mean, abs=1e-5)
    verdicts = ppl.analysis.report(run, texts, tmp_path / "a.html", topics=2, decoded=2, **QUIET)
    assert len(verdicts.tables["topics"]) == 2


class Noisy(nn.Module):
    """x = weight z + noise, with its exact guide."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.shift = weight, nn.Parameter(torch.zeros(()))

    def collate(self, documents):
        return torch.tensor(documents)

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            z = pyro.sample("z", Normal(0.0, 1.0))
            pyro.sample("x", Normal(self.weight * z + self.shift, 1.0), obs=x)


class Exact(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.w = model.weight

    def forward(self, x):
        with pyro.plate("documents", len(x)):
            pyro.sample("z", Normal(self.w * x / (1 + self.w**2), (1 + self.w**2) ** -0.5))


@pytest.mark.parametrize("weight", [0.05, 3.0])
def test_training_warns_of_unused_latents(weight):
    model, data = Noisy(weight), (torch.randn(600) * (1 + weight**2) ** 0.5).tolist()
    with warnings.catch_warnings(record=True, action="always") as caught:
        ppl.fit(model, Exact(model), data, steps=100, **QUIET)
    assert any("does not use its latents" in str(w.message) for w in caught) == (weight < 1)


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_deep_leaves_the_residual_clean(tmp_path, kind):
    model = ppl.NoRBERT(save_masked_lm(tmp_path, kind), layer=2, hidden=8, components=2).eval()
    batch, seen = model.collate(ppl.Corpus(stories(3))), []
    clean = model.states(batch)
    model.layer.active.fill_(True)
    assert not torch.allclose(model.states(batch), clean, atol=1e-3)
    block = model.network.get_submodule(model.layer.place.at)
    block.register_forward_hook(lambda _, given, output: seen.append(given[0]) or 0 * output)
    layered = model.states(batch)  # with the block's result gone, the layer can reach nothing
    model.layer.active.fill_(False)
    torch.testing.assert_close(layered, model.states(batch))
    assert not torch.allclose(*seen, atol=1e-3)


def test_a_stored_layer_keeps_its_place(bert, tmp_path):
    old = ppl.NoRBERT(bert, replaces="residual", z_dim=5, hidden=8)
    ppl.Run(old).save(tmp_path)
    for given in (None, ppl.NoRBERT(bert, hidden=8)):
        assert ppl.load(tmp_path, model=given).model.layer.place == old.layer.place
    with pytest.raises(ppl.InputError, match="replaces = residual"):
        ppl.load(tmp_path, model=ppl.NoRBERT(bert, hidden=8, replaces="feed-forward"))
    assert ppl.NoRBERT(bert, layer="top").layer.model.z_dim > 0.85 * 32


def test_add_layer_takes_an_input_and_keeps_its_variance(tmp_path):
    x = torch.randn(400, 3) @ torch.randn(3, 12) + 0.01 * torch.randn(400, 12)
    network = nn.Sequential(nn.Linear(12, 4))
    wanted = network(x)
    layer = ppl.add_layer(network, "0", [x], side="input", steps=1, components=2, hidden=8, **QUIET)
    assert (layer.run.model.z_dim, layer.freeze) == (3, [])
    assert 0 < (network(x) - wanted).std() < 0.05 * wanted.std()
    layer.save(tmp_path), layer.remove()
    ppl.Layer.load(tmp_path).attach(network)
    assert 0 < (network[0](input=x) - wanted).std() < 0.05 * wanted.std()


def test_a_reading_layer_changes_nothing_and_gives_the_exact_density():
    x = torch.randn(300, 2) @ torch.randn(2, 4) + 0.3 * torch.randn(300, 4)
    model = ppl.GMVAE(4, z_dim=2, components=1, hidden=8)
    model.start_from(x)
    model.mixture.clear()  # it is now probabilistic PCA
    W, scale = model.linear.weight.detach(), model.standard.scale
    covariance = scale[:, None] * (W @ W.T + model.log_variance.exp().item() * torch.eye(4)) * scale
    exact = multivariate_normal(model.standard.mean, covariance)
    network, texts = nn.Sequential(nn.Identity()), x[:12].view(4, 3, 4)
    run = ppl.Run(model, GMVAEGuide(model))
    layer = ppl.Layer(run, "0", output="read", mask=lambda x: x[..., 0] != texts[2, 1, 0])
    assert layer.attach(network) and network(texts) is texts
    found = layer.log_density(texts.split(3))
    wanted = np.delete(exact.logpdf(x[:12]), 7)
    assert found.tokens.log_density.to_numpy() == pytest.approx(wanted, abs=1e-3)
    assert found.tokens.row.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 3]
    assert found.texts[2] == pytest.approx(wanted[6:8].mean(), abs=1e-3)


@pytest.mark.parametrize("layer", [1, "states", "code"])
def test_a_run_gives_each_texts_density(bert, layer):
    texts, options = stories(30), {"layer": layer, "output": "read", "hidden": 8, "components": 2}
    model = (
        ppl.NoRBERT(bert, **options) if layer == 1 else ppl.Seq2Seq(texts, lstm_width=8, **options)
    )
    run = ppl.fit(model, None, texts, steps=1, valid_size=0, **QUIET)
    found = run.log_density(["The cat paints a boat.", "", "A dog"])
    assert found.texts.index.tolist() == [0, 2]
    if layer != "code":
        assert found.tokens.token.tolist() == ["the", "cat", "paints", "a", "boat", ".", "a", "dog"]
        assert found.tokens.position.tolist() == [0, 1, 2, 3, 4, 5, 0, 1]


def test_seq2seq_with_attention_copies_and_trains_on_the_unknown_token():
    texts = stories(300)
    model = ppl.Seq2Seq(texts, attention=True, layer="none", lstm_width=32, lstm_layers=1)
    batch = model.collate(MaskedGroup(ppl.Corpus(texts), "b1", 0, model.unknown_share))
    is_unknown = batch.inputs == model.tokenizer.backend.unk_token_id
    assert is_unknown.sum() > 10
    assert torch.equal(is_unknown, batch.targets == model.tokenizer.backend.unk_token_id)
    with mock.patch.object(model, "collate", wraps=model.collate) as collate:
        run = ppl.fit(model, None, texts, steps=40, first_steps=0, learning_rate=2e-2, **QUIET)
    assert any(call.args[0].unknown for call in collate.call_args_list)
    scores = run.evaluate(stories(40, seed=5), masking="b1", **QUIET)
    assert scores.accuracy > scores.copy_accuracy
    (filled,) = run.impute(["The zebra paints a boat."], rewrite=True, **QUIET)
    assert filled.text == "the [UNK] paints a boat ."


def test_a_frozen_encoder_reads_each_sentence_once(decoder, encoder):
    model, read = ppl.HTHVAE(decoder, **SMALL), []
    guide, texts = MeanField(model, encoder=encoder, **SMALL_GUIDE), stories(12)
    words, before = guide.encoder.words, guide.encoder.words(batch_of(model, texts)).detach()
    own = words._read
    settings = {"topic_steps": 4, "steps": 2, "valid_size": 0, "skip_check": True, **QUIET}

    def noting(texts, at):
        read.extend(texts if words.training else [])  # fit first looks at a few documents
        return own(texts, at)

    with mock.patch.object(words, "_read", noting):
        ppl.fit(model, guide, texts, encoder_learning_rate=0, **settings)
    assert sorted(read) == sorted(
        {each for own in batch_of(model, texts).sentences for each in own}
    )
    words.requires_grad_(False)
    torch.testing.assert_close(words(batch_of(model, texts)), before, atol=0.03, rtol=0)
    shake(words)
    assert not torch.allclose(words(batch_of(model, texts)), before, atol=0.03)


def test_a_later_fit_does_not_start_trained_networks_again(decoder):
    paper = ppl.HTHVAE(decoder, preset="paper", **SMALL)
    guide, settings = MeanField(paper, **SMALL_GUIDE), {"valid_size": 0, **QUIET}
    ppl.fit(paper, guide, stories(8), steps=20, topic_steps=0, **settings)
    again = ppl.fit(paper, guide, stories(40), steps=1, **settings)
    assert {record["stage"] for record in again.history} == {"topics", "decoder"}
    ppl.fit(paper, guide, stories(90), steps=1, topic_steps=1, **settings)
    assert guide.encoder.sentences.layers[0].linear2.weight.norm() > 1
    old, new = (DocumentGuide(ppl.HVAE(decoder, lstm_width=8), **SMALL_GUIDE) for _ in range(2))
    shake(old)
    ppl.fit(new.model, new, stories(8), steps=1, start_from=old, learning_rate=1e-9, **settings)
    torch.testing.assert_close(new.state_dict(), old.state_dict())


def test_optimus_resumes_in_its_first_stage(decoder, encoder, tmp_path):
    def trained(**settings):
        torch.manual_seed(0)
        guide = DocumentGuide(model := ppl.Optimus(decoder, global_dim=2), encoder=encoder)
        run = ppl.fit(model, guide, stories(130), steps=1, valid_size=0, **settings, **QUIET)
        return [(record["stage"], record["loss"]) for record in run.history]

    with pytest.raises(ZeroDivisionError):
        trained(out=tmp_path, callbacks=[lambda record: 1 / (record["step"] - 3)])
    (stages, losses), whole = zip(*trained(out=tmp_path, resume=True), strict=True), trained()
    assert stages == (*["topics"] * 12, "decoder")
    assert losses == pytest.approx([loss for _, loss in whole], rel=1e-2)


def test_optimus_starts_its_guide_from_the_data_for_the_first_stage_alone(decoder, encoder):
    guide = DocumentGuide(model := ppl.Optimus(decoder, global_dim=2), encoder=encoder)
    run = ppl.fit(model, guide, texts := stories(60), topic_steps=1, steps=0, valid_size=0, **QUIET)
    assert run.posterior(texts).z.mean.std(0).tolist() == pytest.approx([1, 1], abs=0.3)


def test_optimus_has_a_bias_to_learn_in_its_first_stage(decoder, encoder):
    """Without one, the guide holds a direction of z constant to serve as it."""
    guide = DocumentGuide(model := ppl.Optimus(decoder, global_dim=2), encoder=encoder)
    before = model.decoder.last_value(torch.zeros(2)).detach().clone()
    ppl.fit(model, guide, stories(30), topic_steps=3, steps=0, valid_size=0, **QUIET)
    assert (model.decoder.last_value(torch.zeros(2)) - before).abs().max() > 1e-3


@pytest.mark.parametrize("topic_steps", [0, 3])
def test_optimus_moves_its_keys_no_faster_than_other_new_weights(decoder, encoder, topic_steps):
    """Large keys make every token act as the start of a text, for some draws from the prior."""
    guide = DocumentGuide(model := ppl.Optimus(decoder, global_dim=2), encoder=encoder)
    keys = model.decoder.to_memory.weight[: model.decoder.shapes[0].numel()].detach()
    weights = [keys, model.decoder.to_input.weight.detach()]
    before = [each.clone() for each in weights]
    ppl.fit(model, guide, stories(30), topic_steps=topic_steps, steps=1, valid_size=0, **QUIET)
    moved = [(now - then).abs().max().item() for now, then in zip(weights, before, strict=True)]
    assert 0 < moved[0] < 1.1 * moved[1]
