"""Training in float16, frozen weights in 16 bits, generation in bfloat16, and the allocator."""

from unittest import mock

import pyro
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import ppl_models as ppl
from helpers import same_weights, snapshot, stories
from ppl_models import allocator
from ppl_models.hardware import pick_precision
from ppl_models.infer.precision import computing_in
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
        optimizer()
        return before - layer.weight.item()

    assert torch.tensor(1e-8).half() == 0
    assert moved(1e-8) == pytest.approx(0.05, rel=0.01)  # Adam's step is lr g / (|g| + 1e-8)
    assert (moved(100.0), optimizer.loss_scale) == (0, 256)
    assert moved(100.0) > 0
    again = FusedAdamW(layer, {layer.weight: ParamGroup(0.1)}, precision=torch.float16)
    again.set_state(optimizer.get_state())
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


def test_generation_in_bfloat16_rounds_the_body_and_never_the_logits(make_pair):
    run, seen = ppl.Run(*make_pair(shaken=True)), set()
    layer = next(each for each in run.model.decoder.lm.modules() if isinstance(each, Conv1D))
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    for precision in (torch.float32, torch.bfloat16):
        seen.clear()
        run.generate(2, max_length=4, precision=str(precision).removeprefix("torch."))
        assert seen == {precision}
    with computing_in(torch.bfloat16, run.model):
        assert run.model.decoder.lm.logits(torch.ones(1, 32)).dtype == torch.float32


@pytest.mark.parametrize("name", ["MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "LD_PRELOAD"])
def test_any_allocator_setting_of_the_users_is_left_alone(monkeypatch, name):
    monkeypatch.setattr(allocator, "_is_keeping", False)
    monkeypatch.setattr(allocator, "ctypes", libc := mock.Mock())
    monkeypatch.setenv(name, "1")
    assert not allocator.keep_freed_memory()
    assert not libc.mock_calls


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
