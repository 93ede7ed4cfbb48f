"""The likelihood is a distribution, and no position sees what comes after it."""

import itertools
import re
from contextlib import nullcontext
from dataclasses import replace

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import (
    SMALL,
    all_sequences,
    batch_of,
    save_network,
    shake,
    stories,
    token_log_probs,
    two_word_tokenizer,
)
from ppl_models.text.decoders.counts import CountDecoder

LIMIT = 5
PRESETS = ["topics", "paper"]
Z_T = torch.tensor([0.5, -1.0, 0.3])


@pytest.fixture(scope="module")
def micro(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("micro"), "gpt2", two_word_tokenizer())


@pytest.fixture(scope="module", params=PRESETS)
def model(decoder, request):
    torch.manual_seed(0)
    model = ppl.HTHVAE(decoder, conditional=True, preset=request.param, **SMALL)
    shake(model)
    return model


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize(
    ("model_class", "variant"),
    [
        *itertools.product([ppl.HTHVAE, ppl.HTVAE], [*PRESETS, "unigrams", "bigrams"]),
        (ppl.LM, "topics"),
    ],
)
def test_all_sequences_sum_to_one(micro, model_class, variant, conditional):
    is_counts = variant not in PRESETS
    model = model_class(micro, conditional=conditional, preset="topics" if is_counts else variant)
    shake(model)
    batch, ended = all_sequences(model, LIMIT, title="b a")
    tokens = batch.tokens
    z = {"z_t": torch.randn(model.options.get("global_dim", 1)).expand(len(tokens), -1)}
    z["z"] = (3 * torch.randn(LIMIT + 1, 32)).expand(len(tokens), -1, -1)
    likelihood = nullcontext()
    if is_counts:
        words = model.decoder.topics.words
        counts = CountDecoder(lambda _: words, ended[:30], 0, len(words.rows), variant == "bigrams")
        likelihood = model.scored_by(counts)
    with likelihood:
        trace = pyro.poutine.trace(pyro.condition(model, z)).get_trace(batch)
    assert isinstance(trace.nodes["tokens"]["fn"].decoder, CountDecoder) == is_counts
    trace.compute_log_prob()
    mass = trace.nodes["tokens"]["log_prob"].double().exp()
    assert mass.sum().item() == pytest.approx(1, abs=1e-5)
    assert 1e-3 < mass[len(ended) :].sum() < 1 - 1e-3


TEXT = "The cat finds a boat. A dog paints the map. Her brother carries some apples."


@given(st.data())
def test_a_later_token_changes_no_earlier_one(model, data):
    batch = batch_of(model, [TEXT], ["A title"])
    at = data.draw(st.integers(1, batch.tokens.shape[1] - 2))
    changed = batch.tokens.clone()
    changed[0, at] = data.draw(st.sampled_from([0, 3, model.decoder.marker]))
    latents = {"z_t": torch.randn(1, 3), "z": torch.randn(1, 3, 2)}
    before = token_log_probs(model, batch, **latents)
    after = token_log_probs(model, replace(batch, tokens=changed), **latents)
    torch.testing.assert_close(after[0, :at], before[0, :at], atol=1e-5, rtol=0)
    assert torch.equal(changed, batch.tokens) or after[0, at] != before[0, at]


@pytest.mark.parametrize("sentence", [1, 2])
def test_z_i_reaches_its_own_sentence_and_not_the_marker_before_it(model, sentence):
    batch, z = batch_of(model, [TEXT], ["A title"]), torch.randn(1, 3, 2)
    moved = z.clone()
    moved[0, sentence] += 2
    before, after = (token_log_probs(model, batch, z_t=Z_T[None], z=each)[0] for each in (z, moved))
    first = (batch.tokens[0] == model.decoder.marker).nonzero()[sentence - 1].item() + 1
    assert torch.equal(before[:first], after[:first])
    assert (before[first] - after[first]).abs() > 1e-5


def test_the_number_of_later_sentences_changes_no_earlier_token(model):
    z = torch.randn(1, 3, 2)
    short = token_log_probs(
        model, batch_of(model, [TEXT[:43]], ["A title"]), z_t=Z_T[None], z=z[:, :2]
    )
    long = token_log_probs(model, batch_of(model, [TEXT], ["A title"]), z_t=Z_T[None], z=z)
    shared = short.shape[1] - 1  # all but end-of-text, which stands where the other has a marker
    torch.testing.assert_close(short[:, :shared], long[:, :shared], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("preset", "way"),
    [*itertools.product(PRESETS, ["to_input", "to_output"]), ("topics", "topics.words")],
)
def test_the_plan_enters_by_each_way_alone(make_pair, preset, way):
    model, _ = make_pair(shaken=True, preset=preset, plan_enters="everywhere")
    for name, weight in model.decoder.named_parameters():
        if re.search("to_input|to_output|topics.words", name) and way not in name:
            weight.data.zero_()
    batch = batch_of(model, [TEXT])
    one, other = (token_log_probs(model, batch, z=torch.randn(1, 3, 2)) for _ in range(2))
    assert (one - other).abs().max() > 0.01


def test_a_documents_score_does_not_depend_on_its_batch(model):
    # A long title beside a long text: together they are wider than the decoder's context.
    texts, titles = [*stories(3), "~" * 110], ["~" * 70, "", "A dog", "A"]
    batch = batch_of(model, texts, titles)
    z = torch.randn(*batch.sentence_mask.shape, 2)
    together = token_log_probs(model, batch, z_t=Z_T.expand(4, -1), z=z).sum(1)
    priors = model.global_prior(batch).mean
    for d, n in enumerate(batch.sentence_mask.sum(1)):
        single = batch_of(model, [texts[d]], [titles[d]])
        alone = token_log_probs(model, single, z_t=Z_T[None], z=z[d : d + 1, :n])
        assert alone.sum().item() == pytest.approx(together[d].item(), abs=1e-3)
        torch.testing.assert_close(model.global_prior(single).mean[0], priors[d], atol=1e-4, rtol=0)
    assert not torch.allclose(priors[0], priors[2], atol=1e-2)


def test_a_title_is_given_but_neither_scored_nor_counted(decoder):
    model = ppl.LM(decoder, conditional=True)
    tokenizer, stock = model.decoder.lm.tokenizer, model.decoder.lm.network
    given_ids, text_ids = tokenizer("My map\n\n").input_ids, tokenizer(TEXT).input_ids
    ids = torch.tensor([[0, *given_ids, *text_ids, 0]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) <= len(given_ids), -100)
    scores = ppl.Run(model).evaluate(ppl.Corpus([TEXT], ["My map"]))
    assert scores.tokens == len(text_ids) + 1
    assert scores.perplexity == pytest.approx(stock(ids, labels=labels).loss.exp().item(), rel=1e-5)
