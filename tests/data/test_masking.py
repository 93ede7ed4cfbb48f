from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.models.norbert.batch import MaskedGroup
from ppl_models.models.norbert.masking import choose_words
from ppl_models.models.norbert.seq2seq import commonest_words

TEXT = "The old sailor isn't mending his nets, and she's in Zürich."
CONTENT = {"old", "sailor", "mending", "nets", "Zürich"}


def hidden(policy):
    return [[TEXT[a:b] for a, b in choose_words(TEXT, policy, seed)] for seed in range(4000)]


@pytest.mark.parametrize(
    ("policy", "chances"),
    [("low", [0.6, 0.2, 0.2]), ("b1", [0.2, 0.8 * 0.2, 0.8 * 0.8 * 0.2, 0.8**3])],
)
def test_policies_that_spare_stop_words(policy, chances):
    drawn = hidden(policy)
    counts = Counter(map(len, drawn))
    assert [counts[n] / 4000 for n in range(len(counts))] == pytest.approx(chances, abs=0.025)
    assert {word for words in drawn for word in words} == CONTENT


@pytest.mark.parametrize(("policy", "rate"), [("medium", 0.4), ("high", 0.6), ("b2", 0.6)])
def test_policies_that_spare_nothing(policy, rate):
    counts = Counter(word for words in hidden(policy) for word in words)
    assert [count / 4000 for count in counts.values()] == pytest.approx([rate] * 13, abs=0.03)


def test_all_models_hide_the_same_whole_words_in_any_batch(bert):
    corpus = ppl.Corpus(stories(60))
    for model in (ppl.NoRBERT(bert, layer="none"), ppl.Seq2Seq(corpus, layer="none")):
        low, disrupted = (
            model.collate(MaskedGroup(corpus, policy, 3)) for policy in ("low", "disrupted")
        )
        for document, targets, holes in zip(corpus, low.targets, low.masked, strict=True):
            words = [document.text[a:b].lower() for a, b in choose_words(document.text, "low", 3)]
            assert model.tokenizer.decode(targets[holes].tolist()).split() == words
        assert torch.equal(low.inputs == model.tokenizer.mask, low.masked)
        assert torch.equal(disrupted.masked, low.masked)
        assert torch.equal(disrupted.inputs[~low.masked], low.targets[~low.masked])
        assert len({*disrupted.inputs[low.masked].tolist()} & {*model.tokenizer.ordinary}) > 10


def test_berts_own_policy(bert):
    model = ppl.NoRBERT(bert, layer="none")
    batch = model.collate(MaskedGroup(ppl.Corpus(stories(1500)), "bert", 0))
    given, true = batch.inputs[batch.masked], batch.targets[batch.masked]
    assert len(true) / (batch.attention_mask.sum().item() - 3000) == pytest.approx(0.15, abs=0.01)
    assert (given == model.tokenizer.mask).float().mean().item() == pytest.approx(0.8, abs=0.02)
    assert (given == true).float().mean().item() == pytest.approx(0.1, abs=0.02)


@given(st.lists(st.text()))
def test_a_saved_vocabulary_gives_itself_again(texts):
    words = ppl.Seq2Seq(["a", *texts], layer="none", lstm_width=2).options["vocabulary"]
    assert ppl.Seq2Seq(words, layer="none", lstm_width=2).options["vocabulary"] == words
    assert commonest_words(["It's a Dog's life, a"]) == [",", "a", "dog's", "it's", "life"]
