"""Saving memory changes no gradient, and such runs are runs like any other."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, first_gradient, same_weights, snapshot, stories
from ppl_models.guides import MeanField
from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.train.weights import joined

TEXTS = stories(30)
QUICK = {"progress": False, "device": "cpu", "precision": "float32"}


def close(one, other):
    torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("most", [1, 3])
def test_the_parts_gradients_add_up_to_the_batchs(make_pair, most):
    def measure(**settings):
        model, guide = make_pair(shaken=True, preset="paper")
        sizes = []
        model.register_forward_pre_hook(
            lambda _, given: sizes.extend([len(given[0])] * torch.is_grad_enabled())
        )
        with pytest.MonkeyPatch.context() as patch:  # with no noise, so that the two compare
            patch.setattr(torch.distributions.Normal, "rsample", lambda self, _=(): self.mean)
            settings |= {"batch_size": 10, "skip_check": True, "kl_warmup": 0, "topic_steps": 0}
            return *first_gradient(model, guide, TEXTS, **settings), sizes

    gradient, record, _ = measure()
    added, added_record, sizes = measure(micro_batch_size=most)
    assert (max(sizes[1:]), sum(sizes[1:])) == (most, 10)  # the first is fit's look at the model
    close(added, gradient)
    assert added_record == pytest.approx(record, rel=1e-5)


def saved_for_backward(train):
    sizes = []

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return train()[0], sum(sizes)


@pytest.mark.parametrize("kind", ["lora", "pretrained encoder", "frozen", "norbert"])
def test_checkpointing_keeps_less_and_gives_the_same_gradient(decoder, encoder, bert, kind):
    def train(**settings):
        torch.manual_seed(0)
        if kind == "norbert":
            model, guide = ppl.NoRBERT(bert, layer=2, hidden=8, components=2), None
            settings |= {"first_steps": 0, "gmvae_steps": 0}
        elif kind == "lora":
            model, guide = ppl.LM(decoder, lora_rank=2, dropout=0.2), None
        else:
            model = ppl.HTHVAE(decoder, preset="paper", dropout=0.2, **SMALL)
            guide = MeanField(model, encoder=encoder, **SMALL_GUIDE)
            settings |= {"topic_steps": 0}
        if kind == "frozen":
            guide, settings = MeanField(model, **SMALL_GUIDE), settings | {"freeze_model": True}
        found = first_gradient(model, guide, TEXTS, **settings)
        assert not any(getattr(part, "gradient_checkpointing", False) for part in model.modules())
        return found

    gradient, size = saved_for_backward(train)
    again, smaller = saved_for_backward(lambda: train(gradient_checkpointing=True))
    close(again, gradient)
    assert smaller < (0.95 if kind == "frozen" else 0.8) * size  # there, most is the guide's


@pytest.mark.slow
@pytest.mark.parametrize("network", ["decoder", "llama"])
def test_lora_trains_its_adapters_alone_and_loads_and_resumes(request, network, tmp_path):
    source = request.getfixturevalue(network)

    def train(out, stop_at=None, **settings):
        torch.manual_seed(0)
        model = ppl.HTHVAE(source, lora_rank=2, **SMALL)
        settings |= {"steps": 4, "topic_steps": 2, "save_every": 2, "micro_batch_size": 2}
        settings |= {"gradient_checkpointing": True, "learning_rate": 1e-2, **QUICK}
        crash = [lambda record: 1 / (record["step"] != stop_at)]
        guide = MeanField(model, **SMALL_GUIDE)
        return ppl.fit(model, guide, TEXTS, out=tmp_path / out, callbacks=crash, **settings)

    run = train("whole")
    ours = snapshot(run.model.decoder.lm)
    adapters = [ours.pop(name) for name in list(ours) if "lora_" in name]
    assert adapters and all(each.any() for each in adapters)
    base = {name.replace(".base_layer", ""): weight for name, weight in ours.items()}
    assert same_weights(base, snapshot(CausalLM(source, 0)))

    with pytest.raises(ZeroDivisionError):
        train("cut", stop_at=3)
    train("cut", resume=True)
    loaded = ppl.load(tmp_path / "cut", device="cpu")
    assert same_weights(*(snapshot(joined(each.model, each.guide)) for each in (run, loaded)))
    new = stories(2, seed=5)
    assert loaded.evaluate(new, particles=2, estimator="is") == run.evaluate(
        new, particles=2, estimator="is"
    )


def test_tensorboard_has_each_step_once_after_a_resume(make_pair, tmp_path):
    settings = {"steps": 4, "topic_steps": 2, "save_every": 2, "out": tmp_path, **QUICK}
    crash = [lambda record: 1 / (record["step"] != 3)]
    with pytest.raises(ZeroDivisionError):
        ppl.fit(*make_pair(), TEXTS, track="tensorboard", callbacks=crash, **settings)
    run = ppl.fit(*make_pair(), TEXTS, resume=True, **settings)
    events = EventAccumulator(str(tmp_path / "tracked")).Reload()
    losses = [r["loss"] for r in run.history if (r["stage"], r["split"]) == ("decoder", "train")]
    logged = events.Scalars("decoder/train/loss")
    assert [each.step for each in logged] == [3, 4, 5, 6]
    assert [each.value for each in logged] == pytest.approx(losses)
    assert [each.step for each in events.Scalars("decoder/valid/kl_global")] == [2, 6]


def test_settings_that_cannot_work_are_refused(make_pair):
    with pytest.raises(ppl.InputError, match="Pass out"):
        ppl.fit(*make_pair(), TEXTS, steps=1, track="tensorboard")
    with pytest.raises(ppl.InputError, match="this has none"):
        ppl.fit(ppl.Seq2Seq(TEXTS, lstm_width=8), None, TEXTS, gradient_checkpointing=True)


def test_a_run_that_does_not_state_an_option_has_its_default(make_pair, tmp_path, command):
    ppl.Run(*make_pair(ppl.LM)).save(tmp_path / "old")
    index = tmp_path / "old/run.json"
    about = json.loads(index.read_text())
    del about["model"]["options"]["lora_rank"]
    index.write_text(json.dumps(about))
    (data := tmp_path / "a.txt").write_text("\n".join(TEXTS))
    words = ["train", "lm", data, "--from", index.parent, "--out", tmp_path / "new"]
    assert "lora_rank is None, not 2" in command(*words, "--lora-rank", 2, fails=True)
