"""The real models that the docs name, 2.5 GB in all. `-m "not hub"` leaves them out."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

import ppl_models as ppl
from helpers import stories
from ppl_models.guides import MeanField

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*had not ended")]

TEXT = "We study cafés, e.g. in Zürich. The <|endoftext|> token is plain text. It costs $3.50."
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def reachable(name):
    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    return name


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.slow),
    ],
)
def test_lm_equals_transformers_own_loss(name):
    stock = AutoModelForCausalLM.from_pretrained(reachable(name), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer(TEXT, split_special_tokens=True).input_ids
    ids = torch.tensor([[tokenizer.bos_token_id, *text, tokenizer.eos_token_id]])
    wanted = stock(ids, labels=ids).loss.exp().item()
    assert ppl.Run(ppl.LM(name)).evaluate([TEXT]).perplexity == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The run trained on")
@pytest.mark.parametrize(
    ("name", "words"),
    [("distilbert/distilgpt2", MINILM), ("HuggingFaceTB/SmolLM2-135M", "scratch")],
)
def test_hthvae_trains_and_reloads(tmp_path, name, words):
    model = ppl.HTHVAE(reachable(name))
    guide = MeanField(model, encoder=words if words == "scratch" else reachable(words))
    before = ppl.Run(model, guide).evaluate([TEXT], particles=2)
    ppl.fit(model, guide, [TEXT], steps=3, topic_steps=3, device="cpu").save(tmp_path)
    after, loaded = (
        ppl.Run(model, guide).evaluate([TEXT], particles=2),
        ppl.load(tmp_path, device="cpu"),
    )
    assert after.perplexity < 0.8 * before.perplexity
    assert loaded.evaluate([TEXT], particles=2) == after
    assert loaded.model.decoder.tokenizer.fingerprint == model.decoder.tokenizer.fingerprint
    assert all(loaded.generate(2, seed=0, max_length=5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased",
    ],
)
def test_norbert_fills_as_transformers_does_and_takes_a_layer(name):
    stock = pipeline("fill-mask", reachable(name), device="cpu")
    (wanted,) = stock(f"Paris is the {stock.tokenizer.mask_token} of France.", top_k=1)
    model = ppl.NoRBERT(name, layer=1, components=2)
    (filled,) = ppl.Run(model).impute(["Paris is the [MASK] of France."], top=1)
    assert filled.text == "Paris is the capital of France."
    assert filled.alternatives[0][0][1] == pytest.approx(wanted["score"], abs=0.01)
    run = ppl.fit(model, None, stories(40), steps=1, first_steps=0, batch_size=4, valid_size=0)
    assert 0.6 < run.evaluate(stories(4, seed=1)).explained_variance < 1
