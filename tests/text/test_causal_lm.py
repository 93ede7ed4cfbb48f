import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, batch_of, byte_tokenizer, save_network, shake, stories
from ppl_models.guides import MeanField
from ppl_models.infer.smc import smc
from ppl_models.text.likelihood import Tokens

ARCHITECTURES = {
    "gpt2": {},
    "llama": {},
    "qwen2": {},
    "gpt_neox": {},
    "phi": {},  # its output layer has a bias
    "bloom": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 32},  # embeddings narrower than the body
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 1.5, "sliding_window": 8},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "mamba": {},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.filterwarnings("ignore:.*had not ended")
def test_lm_equals_transformers_own_loss_and_hthvae_runs(tmp_path, kind):
    folder = save_network(tmp_path, kind, byte_tokenizer(), **ARCHITECTURES[kind])
    stock, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    texts = stories(3)
    scores = ppl.Run(ppl.LM(folder)).evaluate(texts).per_document
    for text, row in zip(texts, scores.itertuples(), strict=True):
        ids = torch.tensor([[0, *tokenizer(text, add_special_tokens=False).input_ids, 0]])
        assert row.tokens == ids.shape[1] - 1
        assert row.perplexity == pytest.approx(stock(ids, labels=ids).loss.exp().item(), rel=1e-5)
    model = ppl.HTHVAE(folder, **SMALL)
    run = ppl.fit(model, MeanField(model), texts, steps=1, progress=False)
    assert len(run.generate(2, max_length=12)) == 2


def test_a_model_that_sees_later_tokens_is_refused(encoder):
    with pytest.raises(ppl.InputError, match="not a causal model"):
        ppl.LM(encoder)


def test_a_folder_that_is_no_model_is_refused(tmp_path, decoder):
    with pytest.raises(ppl.InputError, match="Cannot load the model"):
        ppl.LM(tmp_path)
    AutoModelForCausalLM.from_pretrained(decoder).save_pretrained(tmp_path)
    with pytest.raises(ppl.InputError, match="tokenizer"):
        ppl.LM(tmp_path)


def test_dropout_replaces_the_configured_rates(decoder):
    assert json.loads(Path(decoder, "config.json").read_text())["resid_pdrop"] == 0.1
    inputs = torch.randn(1, 4, 32)
    for dropout in (0.0, 0.3):
        lm = ppl.LM(decoder, dropout=dropout).decoder.lm
        assert torch.equal(lm.states(inputs), lm.states(inputs)) == (dropout == 0)


@pytest.mark.parametrize("plan_enters", ["logits", "everywhere"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_smc_scores_each_sentence_as_the_whole_text_does(tmp_path, kind, plan_enters, monkeypatch):
    """Also after resampling, when the cache must have followed its particles."""
    folder = save_network(tmp_path, kind, byte_tokenizer(), **ARCHITECTURES[kind])
    model = ppl.HTHVAE(folder, conditional=True, plan_enters=plan_enters, **SMALL)
    guide = MeanField(model, **SMALL_GUIDE)
    shake(model, guide)
    if plan_enters == "everywhere":
        model.decoder.planning.to_input.weight.data *= 5
    texts = ["A dog. The cat paints. Why? Her brother.", "The cat. A dog. No."]
    from_cache, errors = Tokens.sentence_log_prob, []

    def both_ways(self, value, i, caches):
        is_marker = (value == model.decoder.marker).long()
        again = self.token_log_probs(value) * (is_marker.cumsum(1) - is_marker == i)
        found = from_cache(self, value, i, caches)
        errors.append((found - again.sum(-1)).abs().max())
        return found

    monkeypatch.setattr(Tokens, "sentence_log_prob", both_ways)
    smc(model.eval(), guide, batch_of(model, texts, ["A long title", "B"]), 12, threshold=1.0)
    assert len(errors) == 4
    assert max(errors) < 2e-4
