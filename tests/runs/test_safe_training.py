"""Training loses nothing: not a run, not a stage, and not the weights that it was given."""

import signal
from collections import Counter
from contextlib import nullcontext, suppress

import pyro
import pytest
import torch

import ppl_models as ppl
from helpers import blobs, same_weights, snapshot, stories
from ppl_models.guides import GMVAEGuide
from ppl_models.train.weights import joined

TEXTS, OTHERS = stories(90)[:70], stories(90)[70:]
QUICK = {"progress": False, "batch_size": 4, "device": "cpu"}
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


@pytest.mark.filterwarnings("ignore:Training ")
@pytest.mark.parametrize(
    "earlier",
    [{"steps": 1}, {"steps": 30}, {"steps": 9, "callbacks": [interrupt("topics", 7)]}],
    ids=["a trial", "a training", "a stopped one"],
)
def test_every_fit_runs_every_stage(make_pair, tmp_path, earlier):
    ppl.fit(*make_pair(), TEXTS, out=tmp_path, **earlier, **QUICK)
    run = ppl.load(tmp_path)
    again = ppl.fit(run.model, run.guide, TEXTS, steps=4, **QUICK)
    assert steps_of(again) == {"topics": TOPIC_STEPS, "decoder": 4}


@pytest.mark.filterwarnings("ignore:Training ")
def test_a_first_stage_that_has_nothing_to_gain_ends_early(make_pair):
    run = ppl.fit(*make_pair(), TEXTS, steps=0, topic_steps=300, **QUICK)
    again = ppl.fit(run.model, run.guide, TEXTS, steps=0, topic_steps=100_000, **QUICK)
    assert steps_of(again)["topics"] < 1000


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("preset", ["topics", "paper"])
@pytest.mark.parametrize("how", ["fit", "the decoder", "the counts"])
def test_weights_that_have_trained_never_start_again(make_pair, preset, how):
    """A copy of the weights carries no record, and neither does one of Pyro's objectives."""
    model, guide = make_pair(preset=preset)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    if how == "fit":
        ppl.fit(model, guide, TEXTS, steps=0, topic_steps=2, **QUICK)
    else:
        with model.count_likelihood(TEXTS) if how == "the counts" else nullcontext():
            svi.step(next(model.batches(TEXTS)))
    copy = ppl.Run(*make_pair(preset=preset))
    joined(copy.model, copy.guide).load_state_dict(before := weights(ppl.Run(model, guide)))
    still = {"optimizer": pyro.optim.SGD({"lr": 0.0}), "valid_size": 0}
    ppl.fit(copy.model, copy.guide, TEXTS, steps=1, **still, **QUICK)
    assert same_weights(weights(copy), before)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trial_on_a_few_documents_does_not_limit_the_vocabulary(make_pair):
    model, guide = make_pair()
    ppl.fit(model, guide, TEXTS[:4], steps=2, **QUICK)
    few = model.decoder.topics.words.rows.clone()
    settings = {"steps": 1, "valid_size": 0, **QUICK}
    tried, new = (ppl.fit(*pair, TEXTS, **settings) for pair in ((model, guide), make_pair()))
    for table in (model.decoder.topics.words, tried.guide.encoder.words):
        assert torch.equal(table.rows > 0, new.model.decoder.topics.words.rows > 0)
        assert torch.equal(table.rows[few > 0], few[few > 0])
        assert table.rows.max() == (table.rows > 0).sum() > few.max()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nor_that_of_an_lstm(decoder):
    model = ppl.ARAE(decoder, lstm_width=8, common_tokens=100)
    ppl.fit(model, None, ["aaa", "aab"], steps=1, valid_size=0, **QUICK)
    few = model.decoder.shortlist.rows.clone()
    ppl.fit(model, None, TEXTS, steps=1, valid_size=0, **QUICK)
    rows = model.decoder.shortlist.rows
    assert torch.equal(rows[few > 0], few[few > 0])
    assert rows.max() == (rows > 0).sum() > few.max() + 15


def test_a_gmvae_starts_from_the_data_once():
    x, model = blobs(400)[0], ppl.GMVAE(8, hidden=8, components=2)
    ppl.fit(model, guide := GMVAEGuide(model), x[:100], steps=1, valid_size=0, **QUICK)
    ppl.fit(model, guide, x, steps=1, valid_size=0, **QUICK)
    torch.testing.assert_close(model.standard.mean, x[:100].mean(0))


def test_a_larger_budget_goes_on_in_the_last_stage(make_pair, tmp_path):
    ppl.fit(*make_pair(), TEXTS, steps=1, out=tmp_path, **QUICK)
    run = ppl.fit(*make_pair(), TEXTS, steps=8, out=tmp_path, resume=True, **QUICK)
    assert steps_of(run) == {"topics": 12, "decoder": 8}


@pytest.mark.parametrize("model_class", [ppl.LM, ppl.HTHVAE])
@pytest.mark.parametrize("rate", [0.5, 1e9])
def test_the_given_weights_are_kept_if_training_does_not_beat_them(
    make_pair, tmp_path, model_class, rate, recwarn
):
    run = ppl.fit(*make_pair(model_class), TEXTS, steps=20, learning_rate=3e-3, **QUICK)
    before = weights(run)
    with suppress(FloatingPointError):
        ppl.fit(run.model, run.guide, TEXTS, steps=5, learning_rate=rate, out=tmp_path, **QUICK)
        assert any("keeps the weights that it was given" in str(w.message) for w in recwarn)
        assert same_weights(weights(ppl.load(tmp_path, device="cpu")), before)
    assert same_weights(weights(run), before)


def test_the_given_guide_is_kept_if_it_is_spoiled_before_the_last_stage(make_pair):
    run = ppl.fit(*make_pair(), TEXTS, steps=20, learning_rate=3e-3, **QUICK)
    before = weights(run)

    def spoil(record):
        if "given" in record:
            run.guide.global_head.mlp[-1].bias.data += 5

    with pytest.warns(UserWarning, match="keeps the weights that it was given"):
        ppl.fit(run.model, run.guide, TEXTS, steps=2, freeze_model=True, callbacks=[spoil], **QUICK)
    assert same_weights(weights(run), before)


def test_a_network_that_ends_worse_with_its_new_layer_says_so(bert):
    plain = ppl.fit(
        ppl.NoRBERT(bert, layer="none"), None, TEXTS, steps=60, learning_rate=1e-2, **QUICK
    )
    model = plain.model.with_layer(
        "top", hidden=8, components=2, output="noisy", noise_variance=1e4
    )
    with pytest.warns(UserWarning, match="worse than the .* of the model before training"):
        ppl.fit(model, None, TEXTS, steps=2, first_steps=0, learning_rate=1e-3, **QUICK)
    assert model.has_active_layer
