"""Training in float16, frozen weights in 16 bits, and the faster products for fixed weights."""

from unittest import mock

import pyro
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import ppl_models as ppl
from helpers import same_weights, snapshot, stories
from ppl_models import allocator, products
from ppl_models.hardware import pick_precision
from ppl_models.train.optimizer import FusedAdamW, ParamGroup

QUICK = {"progress": False, "device": "cpu", "valid_size": 0}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("capability", "wanted"), [(6, torch.float32), (7, torch.float16), (8, torch.bfloat16)]
)
def test_a_gpu_gets_the_precision_that_it_has(monkeypatch, capability, wanted):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 5))
    assert pick_precision("auto", torch.device("cuda")) == wanted


def test_loss_scaling_keeps_small_gradients_and_skips_an_overflow():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = FusedAdamW(layer, {layer.weight: ParamGroup(0.1, 0.0)}, precision=torch.float16)

    def moved(size):
        before = layer.weight.item()
        with torch.autocast("cpu", torch.float16):
            output = layer(torch.ones(1))
        (optimizer.loss_scale * size * output.float()).sum().backward()
        optimizer.step()
        return before - layer.weight.item()

    assert torch.tensor(1e-8).half() == 0
    assert moved(1e-8) == pytest.approx(0.05, rel=0.01)  # Adam's step is lr g / (|g| + 1e-8)
    assert (moved(100.0), optimizer.loss_scale) == (0, 256)
    assert moved(100.0) > 0
    again = FusedAdamW(layer, {layer.weight: ParamGroup(0.1)}, precision=torch.float16)
    again.load_state_dict(optimizer.state_dict())
    assert again.loss_scale == 256
    with pytest.raises(FloatingPointError):
        for _ in range(5):
            moved(torch.nan)


def test_float16_follows_float32_with_its_densities_in_float32(make_pair):
    losses, types = {}, set()

    class Types(pyro.poutine.messenger.Messenger):
        def _pyro_post_sample(self, site):
            if site["name"] in ("z_t", "z"):
                types.add(site["fn"].log_prob(site["value"]).dtype)

    for precision in ("float32", "float16"):
        settings = {"steps": 5, "topic_steps": 2, "learning_rate": 3e-3, "skip_check": True}
        with Types():
            run = ppl.fit(*make_pair(), stories(8), precision=precision, **settings, **QUICK)
        losses[precision] = [record["loss"] for record in run.history]
    assert types == {torch.float32}
    assert losses["float16"] == pytest.approx(losses["float32"], rel=3e-3)
    assert losses["float16"] != losses["float32"]
    assert losses["float16"][-1] < 0.97 * losses["float16"][2]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_under_lora_the_frozen_matrices_have_16_bits(make_pair, tmp_path, precision):
    model, guide = make_pair(lora_rank=2)
    seen = {}

    def look(_):
        seen.update({name: w.dtype for name, w in model.decoder.lm.named_parameters()})

    settings = {"steps": 2, "topic_steps": 0, "out": tmp_path, "callbacks": [look]}
    run = ppl.fit(model, guide, stories(8), precision=precision, **settings, **QUICK)
    halved = {name for name, dtype in seen.items() if dtype == getattr(torch, precision)}
    assert halved == {name for name in seen if name.endswith("base_layer.weight")} != set()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    both = [r.evaluate(["A dog."], estimator="is", particles=2) for r in (run, ppl.load(tmp_path))]
    assert both[0].log_likelihood == both[1].log_likelihood


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(products, "_LEAST_NUMBERS", 1)
    monkeypatch.setattr(products, "_prefers_onednn", torch.backends.mkldnn.is_available)


@pytest.mark.parametrize(("precision", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_fast_products_are_the_usual_ones(any_size, precision, error):
    network, x = nn.Sequential(Conv1D(12, 8), nn.Linear(12, 5)), torch.randn(2, 3, 8)
    nn.init.normal_(network[0].weight)
    network[1].weight.data += 10  # a share that is common to all outputs, as in GPT-2's logits
    with products.with_fixed(network.parameters(), precision), products.fast_products() as mode:
        assert network(x).requires_grad
        for _ in range(2):
            with torch.no_grad():
                found = network(x).log_softmax(-1)
                network[0].weight.mul_(-1)  # its copy is then out of date
            with torch.no_grad():
                assert not torch.allclose(network(x).log_softmax(-1), found, atol=error)
                network[0].weight.mul_(-1)
            torch.testing.assert_close(found, network(x).log_softmax(-1), atol=error, rtol=0)
    assert mode is None or len(mode.copies) > 2


def test_scores_and_texts_are_the_same_through_fast_products(make_pair, request):
    run = ppl.Run(*make_pair(shaken=True))

    def results():
        texts = run.generate(2, seed=0, max_length=6, precision="float32")
        return run.evaluate(["A dog. A cat."], particles=2, temperatures=2).log_likelihood, texts

    score, texts = results()
    request.getfixturevalue("any_size")
    with mock.patch.object(products, "_Copy", wraps=products._Copy) as copies:
        assert results() == (pytest.approx(score, abs=1e-2), texts)
        assert len(run.generate(2, max_length=4, precision="bfloat16")) == 2
    assert torch.bfloat16 in {call.args[1] for call in copies.call_args_list}


def test_fit_keeps_freed_memory_only_while_it_runs(make_pair, monkeypatch):
    libc, during = mock.Mock(), []
    monkeypatch.setattr(allocator, "_is_keeping", False)
    monkeypatch.setattr(allocator, "ctypes", mock.Mock(CDLL=lambda _: libc))
    monkeypatch.setattr(allocator, "platform", mock.Mock(libc_ver=lambda: ("glibc", "")))
    monkeypatch.setattr(allocator, "os", mock.Mock(environ={}))

    def most_mappings(*_):
        during.append(dict(call.args for call in libc.mallopt.call_args_list)[-4])

    ppl.fit(*make_pair(ppl.LM), stories(4), steps=1, callbacks=[most_mappings], **QUICK)
    most_mappings()
    assert during == [0, 65536]


def test_a_frozen_model_is_not_rounded(make_pair):
    model, guide = make_pair(lora_rank=2)
    before, settings = snapshot(model), {"steps": 1, "topic_steps": 0, "precision": "bfloat16"}
    ppl.fit(model, guide, stories(4), freeze_model=True, **settings, **QUICK)
    assert same_weights(before, snapshot(model))
