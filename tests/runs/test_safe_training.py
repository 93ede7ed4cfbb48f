"""Training loses nothing: not a run, not a stage, and not the weights that it was given."""

import signal
from collections import Counter
from contextlib import suppress

import pytest
import torch

import ppl_models as ppl
from helpers import blobs, same_weights, snapshot, stories
from ppl_models.guides import GMVAEGuide
from ppl_models.train.weights import joined

TEXTS, OTHERS = stories(90)[:70], stories(90)[70:]
QUICK = {"progress": False, "device": "cpu"}
TOPIC_STEPS = 30  # ten epochs of the 66 texts that are not held out


def steps_of(run):
    return Counter(record["stage"] for record in run.history if record["split"] == "train")


def weights(run):
    return snapshot(joined(run.model, run.guide))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(stage, step):
    wanted = {"stage": stage, "step": step, "split": "train"}
    return lambda record: wanted.items() <= record.items() and signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("model_class", [ppl.LM, ppl.HTHVAE])
@pytest.mark.parametrize("rate", [2, 1e6])
@pytest.mark.parametrize("valid_size", [0, 64])
def test_a_run_is_not_overwritten_by_one_that_diverges(
    make_pair, tmp_path, model_class, rate, valid_size
):
    settings = {"out": tmp_path, "valid_size": valid_size, "save_every": 1, **QUICK}
    ppl.fit(*make_pair(model_class), TEXTS, steps=1, **settings)
    before = files(tmp_path)
    with pytest.raises(FloatingPointError, match="has been kept"):
        pair = make_pair(model_class)
        ppl.fit(*pair, TEXTS, steps=6, learning_rate=rate, overwrite=True, **settings)
    assert files(tmp_path) == before


@pytest.mark.parametrize(("stage", "step"), [("topics", 1), ("decoder", 1), ("decoder", 3)])
def test_a_run_is_overwritten_once_the_last_stage_has_validated(make_pair, tmp_path, stage, step):
    ppl.fit(*make_pair(ppl.LM), TEXTS, steps=1, out=tmp_path, **QUICK)
    before, settings = files(tmp_path), {"steps": 9, "valid_every": 2, "topic_steps": 2, **QUICK}
    with pytest.warns(UserWarning, match="was stopped") as caught:
        stop = [interrupt(stage, step)]
        ppl.fit(*make_pair(), TEXTS, out=tmp_path, overwrite=True, callbacks=stop, **settings)
    assert (files(tmp_path) == before) == (step == 1)
    assert ("has been kept" in str(caught[-1].message)) == (step == 1)


@pytest.mark.parametrize("where", ["callback", "step"])
def test_an_exception_saves_the_steps_before_it(make_pair, tmp_path, where):
    model, guide = make_pair()

    def fail(record):
        if (record["stage"], record["step"]) == ("decoder", 3):
            if where == "callback":
                raise KeyError("mine")
            guide.register_forward_pre_hook(lambda *_: {}["mine"])

    with pytest.raises(KeyError, match="mine"):
        ppl.fit(model, guide, TEXTS, steps=8, out=tmp_path, callbacks=[fail], **QUICK)
    saved = ppl.load(tmp_path, device="cpu")
    assert steps_of(saved) == {"topics": TOPIC_STEPS, "decoder": 3}
    assert same_weights(weights(saved), weights(ppl.Run(model, guide)))


def test_a_backward_pass_changes_nothing_in_the_next_fit(make_pair):
    model, guide = make_pair()
    ppl.ELBO().differentiable_loss(model, guide, next(model.batches(TEXTS))).backward()
    tried, new = (ppl.fit(*pair, TEXTS, steps=4, **QUICK) for pair in ((model, guide), make_pair()))
    assert same_weights(weights(tried), weights(new))


@pytest.mark.filterwarnings("ignore:Training was stopped")
@pytest.mark.parametrize(
    ("trial", "left"),
    [
        ({"steps": 1}, TOPIC_STEPS - 12),
        ({"steps": 1, "topic_steps": 2}, TOPIC_STEPS - 2),
        ({"steps": 1, "topic_steps": 0}, TOPIC_STEPS),
        ({"steps": 9, "callbacks": [interrupt("topics", 7)]}, TOPIC_STEPS - 7),
    ],
)
@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_fit_makes_up_the_first_stage(make_pair, tmp_path, trial, left, through_a_file):
    run = ppl.fit(*make_pair(), TEXTS, out=tmp_path, **trial, **QUICK)
    run = ppl.load(tmp_path) if through_a_file else run
    assert steps_of(ppl.fit(run.model, run.guide, TEXTS, steps=4, **QUICK))["topics"] == left
    with pytest.warns(UserWarning, match="stage topics is left out"):
        assert steps_of(ppl.fit(run.model, run.guide, TEXTS, steps=4, **QUICK)) == {"decoder": 4}


def test_a_trial_on_a_few_documents_does_not_fix_the_vocabulary(make_pair):
    model, guide = make_pair()
    ppl.fit(model, guide, TEXTS[:3], steps=2, **QUICK)
    tried, new = (ppl.fit(*pair, TEXTS, steps=4, **QUICK) for pair in ((model, guide), make_pair()))
    assert steps_of(tried) == steps_of(new)
    assert torch.equal(*(run.model.decoder.topics.words.rows for run in (tried, new)))
    assert torch.equal(*(run.guide.encoder.words.rows for run in (tried, new)))


def test_a_trial_on_a_few_vectors_does_not_fix_a_gmvaes_start():
    x, model = blobs(400)[0], ppl.GMVAE(8, hidden=8, components=2)
    ppl.fit(model, guide := GMVAEGuide(model), x[:3], steps=1, **QUICK)
    ppl.fit(model, guide, x, steps=1, **QUICK)
    torch.testing.assert_close(model.standard.mean, x.mean(0))


def test_resuming_a_trial_makes_up_the_first_stage(make_pair, tmp_path):
    ppl.fit(*make_pair(), TEXTS, steps=1, out=tmp_path, **QUICK)
    settings = {"steps": 8, "out": tmp_path, "resume": True, **QUICK}
    with pytest.warns(UserWarning, match="step 20 of the stage topics"):
        ppl.fit(*make_pair(), TEXTS, callbacks=[interrupt("topics", 20)], **settings)
    run = ppl.fit(*make_pair(), TEXTS, **settings)
    assert steps_of(run) == {"topics": TOPIC_STEPS, "decoder": 8}
    assert ppl.load(tmp_path).model.completed["topics"].steps == TOPIC_STEPS


@pytest.mark.parametrize("resume", [False, True])
def test_seq2seq_makes_up_both_earlier_stages(tmp_path, resume):
    model = ppl.Seq2Seq(TEXTS, lstm_width=8, hidden=8, components=2)
    ppl.fit(model, None, TEXTS, steps=1, out=tmp_path, **QUICK)
    again = {"out": tmp_path, "resume": True} if resume else {}
    run = ppl.fit(model, None, TEXTS, steps=4, **again, **QUICK)
    # The GMVAE starts again, since the weights below it have changed.
    assert steps_of(run) == {"network": 3 + resume, "gmvae": 40 + 10 * resume, "fine-tuning": 4}
    assert model.has_active_layer
    with pytest.warns(UserWarning, match="stage network is left out"):
        run = ppl.fit(model.with_layer("code"), None, TEXTS, steps=2, **QUICK)
    assert steps_of(run) == {"gmvae": 20, "fine-tuning": 2}


@pytest.mark.parametrize("model_class", [ppl.LM, ppl.HTHVAE])
@pytest.mark.parametrize("rate", [0.5, 1e9])
def test_the_given_weights_are_kept_if_training_does_not_beat_them(
    make_pair, tmp_path, model_class, rate, recwarn
):
    run = ppl.fit(*make_pair(model_class), TEXTS, steps=20, learning_rate=3e-3, **QUICK)
    before, completed = weights(run), run.model.completed
    with suppress(FloatingPointError):
        ppl.fit(run.model, run.guide, TEXTS, steps=5, learning_rate=rate, out=tmp_path, **QUICK)
        assert any("keeps the weights that it was given" in str(w.message) for w in recwarn)
        assert same_weights(weights(ppl.load(tmp_path, device="cpu")), before)
    assert same_weights(weights(run), before)
    assert run.model.completed.stages == completed.stages


def test_the_given_guide_is_kept_if_the_first_stage_spoils_it(make_pair):
    run = ppl.fit(*make_pair(), TEXTS, steps=20, learning_rate=3e-3, **QUICK)
    before = weights(run)

    def spoil(record):
        if (record["stage"], record["step"]) == ("topics", 1):
            run.guide.global_head.mlp[-1].bias.data += 5

    with pytest.warns(UserWarning, match="keeps the weights that it was given"):
        ppl.fit(run.model, run.guide, TEXTS, steps=2, freeze_model=True, callbacks=[spoil], **QUICK)
    assert same_weights(weights(run), before)


def test_a_network_that_ends_worse_with_its_new_layer_says_so(bert):
    model = ppl.NoRBERT(bert, hidden=8, components=2)
    with pytest.warns(UserWarning, match="worse than the .* of the model before training"):
        ppl.fit(model, None, TEXTS, steps=2, learning_rate=1, **QUICK)
    assert model.has_active_layer
