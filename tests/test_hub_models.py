"""The real models that the docs name. They download 1.3 GB; `-m "not hub"` leaves them out."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ppl_models as ppl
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
    "name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
)
def test_lm_equals_transformers_own_loss(name):
    stock = AutoModelForCausalLM.from_pretrained(reachable(name), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer(TEXT, split_special_tokens=True).input_ids
    ids = torch.tensor([[tokenizer.bos_token_id, *text, tokenizer.eos_token_id]])
    wanted = stock(ids, labels=ids).loss.exp().item()
    assert ppl.Run(ppl.LM(name)).evaluate([TEXT]).perplexity == pytest.approx(wanted, rel=1e-4)


@pytest.mark.filterwarnings("ignore:The run trained on")
@pytest.mark.parametrize(
    ("name", "words"),
    [("distilbert/distilgpt2", MINILM), ("HuggingFaceTB/SmolLM2-135M", "scratch")],
)
def test_hthvae_trains_and_reloads(tmp_path, name, words):
    model = ppl.HTHVAE(reachable(name))
    guide = MeanField(model, encoder=words if words == "scratch" else reachable(words))
    before = ppl.Run(model, guide).evaluate([TEXT], particles=2)
    ppl.fit(model, guide, [TEXT], steps=3, device="cpu").save(tmp_path)
    after, loaded = (
        ppl.Run(model, guide).evaluate([TEXT], particles=2),
        ppl.load(tmp_path, device="cpu"),
    )
    assert after.perplexity < 0.8 * before.perplexity
    assert loaded.evaluate([TEXT], particles=2) == after
    assert loaded.model.decoder.tokenizer.fingerprint == model.decoder.tokenizer.fingerprint
    assert all(loaded.generate(2, seed=0, max_length=5))
