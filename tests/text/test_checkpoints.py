"""Checkpoints that are not quite what their configuration says."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import ppl_models as ppl
from helpers import END, SMALL, SMALL_GUIDE, byte_tokenizer, save_network, stories
from ppl_models.guides import MeanField

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXTS = stories(6)


def test_no_kernel_is_taken_from_the_hub(decoder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "transformers.PreTrainedModel.set_use_kernels", lambda _, use, *__, **___: asked.append(use)
    )
    ppl.LM(decoder)
    assert asked == [False]


def test_missing_weights_are_refused(tmp_path, bert, llama):
    for source, build in ((bert, ppl.NoRBERT), (llama, ppl.LM)):
        AutoModel.from_pretrained(source).save_pretrained(folder := tmp_path / build.__name__)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        with pytest.raises(ppl.InputError, match=r"lacks \d+ weights? of a .* would be random"):
            build(folder)
    assert MeanField(ppl.HTHVAE(llama, **SMALL), encoder=bert).encoder  # it lacks only a pooler


@pytest.mark.parametrize("build", [ppl.LM, ppl.HVAE])
def test_a_tokenizer_with_more_words_than_embeddings_is_refused(tmp_path, build):
    tokenizer = byte_tokenizer()
    folder = save_network(tmp_path, "gpt2", tokenizer)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # which no text gives
    tokenizer.save_pretrained(folder)
    assert build(folder).collate(["A [PAD]"]).tokens.max() < 330
    tokenizer.add_tokens(["sailor-boy"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(ppl.InputError, match=r"332 tokens.*embeddings for 330"):
        build(folder)


def test_a_head_that_differs_from_its_tied_embeddings_saves_and_loads(tmp_path):
    folder = save_network(tmp_path / "decoder", "gpt2", byte_tokenizer())
    weights = load_file(file := Path(folder, "model.safetensors"))
    save_file(weights | {"lm_head.weight": torch.randn(330, 32)}, file, {"format": "pt"})
    run = ppl.fit(ppl.LM(folder), None, TEXTS, steps=1, out=tmp_path / "run", progress=False)
    assert run.model.decoder.lm.head.weight is not run.model.decoder.lm.embedding.weight
    assert ppl.load(tmp_path / "run").evaluate(TEXTS) == run.evaluate(TEXTS)


def test_a_decoder_that_takes_no_plan_is_refused_when_it_is_built(tmp_path):
    sizes = {"head_dim": 16, "vocab_size_per_layer_input": 330, "hidden_size_per_layer_input": 8}
    folder = save_network(tmp_path, "gemma4_text", byte_tokenizer(), **sizes)
    for build in (ppl.HTHVAE, ppl.Optimus):
        with pytest.raises(ppl.InputError, match="does not take embeddings with a latent"):
            build(folder)
    assert ppl.Run(ppl.LM(folder)).evaluate(TEXTS).perplexity > 1


def test_mpts_own_names_for_its_context_and_dropout_count(tmp_path):
    folder = save_network(tmp_path / "mpt", "mpt", byte_tokenizer(), max_seq_len=24)
    config = json.loads((file := Path(folder, "config.json")).read_text())
    del config["max_position_embeddings"]
    file.write_text(json.dumps(config))
    ppl.Run(ppl.LM(folder, dropout=0.3)).save(tmp_path / "run")
    run, inputs = ppl.load(tmp_path / "run"), torch.randn(1, 4, 32)
    assert run.evaluate([" ".join(TEXTS)]).per_piece.tokens.max() <= 24
    lm = run.model.decoder.lm.train()
    assert not torch.equal(lm.states(inputs), lm.states(inputs))


def test_longrope_is_used_only_as_far_as_it_is_causal(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 32}
    folder = save_network(tmp_path, "phi3", byte_tokenizer(), **settings)
    stock, ids = AutoModelForCausalLM.from_pretrained(folder), torch.arange(33)[None]
    first = [stock(ids[:, :size]).logits[0, :8] for size in (8, 32, 33)]
    assert torch.allclose(first[0], first[1], atol=1e-5) and not torch.allclose(
        *first[1:], atol=1e-3
    )
    model = ppl.HTHVAE(folder, **SMALL)
    run = ppl.Run(model, MeanField(model, **SMALL_GUIDE))
    scores = [
        run.evaluate([" ".join(TEXTS)], estimator=name, particles=64) for name in ("is", "smc")
    ]
    assert model.decoder.tokenizer.context == 32
    assert scores[0].perplexity == pytest.approx(scores[1].perplexity, rel=0.01)


@pytest.mark.parametrize(
    ("bos", "eos", "start"),
    [
        ("<|im_start|>", "<|im_end|>", END),
        (None, "<|im_end|>", END),
        ("<|begin_of_text|>", "<|eot_id|>", "<|begin_of_text|>"),
        ("[BOS]", "[|endofturn|]", "[BOS]"),
        (None, "<|user|>", END),
    ],
)
def test_a_chat_models_turn_markers_are_not_the_documents_ends(tmp_path, bos, eos, start):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": eos} | ({"bos_token": bos} if bos else {}))
    tokenizer.bos_token = bos
    folder = save_network(tmp_path / "chat", "llama", tokenizer)
    ppl.Run(model := ppl.LM(folder)).save(tmp_path / "run")
    for each in (model, ppl.load(tmp_path / "run").model):
        ours = each.decoder.tokenizer
        assert tokenizer.convert_ids_to_tokens([ours.start, ours.end]) == [start, END]
    # A run from before this rule has the turn's markers in its copy of the tokenizer.
    tokenizer.save_pretrained(next((tmp_path / "run").glob("*/network-0")))
    for given in (None, ppl.LM(folder)):
        old = ppl.load(tmp_path / "run", model=given).model.decoder.tokenizer
        assert old.end == tokenizer.eos_token_id
