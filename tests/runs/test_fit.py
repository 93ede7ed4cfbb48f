import json
import math
import signal

import pyro
import pytest
import torch
from pyro.distributions import Normal

import ppl_models as ppl
from helpers import same_weights, snapshot, stories
from ppl_models.data.seen import trained_on
from ppl_models.guides import MeanField
from ppl_models.run import storage

TEXTS = stories(40)
QUICK = {"progress": False, "batch_size": 4, "learning_rate": 3e-3, "device": "cpu"}
KINDS = [ppl.HTHVAE, ppl.HTVAE, ppl.LM]


def records(run, split="train", stage="decoder"):
    return [r for r in run.history if (r["stage"], r["split"]) == (stage, split)]


def weights(run):
    return snapshot(storage.joined(run.model, run.guide))


def at_step(step, action, stage="decoder"):
    wanted = {"stage": stage, "step": step, "split": "train"}
    return lambda record: action() if wanted.items() <= record.items() else None


def crash():
    raise RuntimeError("crash")


@pytest.mark.parametrize(
    ("model_class", "precision"),
    [
        (ppl.HTHVAE, "bfloat16"),
        (ppl.LM, "float32"),
        pytest.param(ppl.HTVAE, "float32", marks=pytest.mark.slow),
        pytest.param(ppl.LM, "bfloat16", marks=pytest.mark.slow),
        pytest.param(ppl.HTHVAE, "float32", marks=pytest.mark.slow),
        pytest.param(ppl.HTVAE, "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_training_lowers_held_out_perplexity(make_pair, model_class, precision):
    train, test = ppl.Corpus(stories(200)).split(0.9, 0.1)
    pair = make_pair(model_class)
    before = ppl.Run(*pair).evaluate(test, particles=2, estimator="is").perplexity
    run = ppl.fit(*pair, train, steps=60, precision=precision, **QUICK)
    assert run.evaluate(test, particles=2, estimator="is").perplexity < 0.2 * before


@pytest.mark.parametrize(
    ("preset", "budget"),
    [("topics", {"topic_steps": 8, "steps": 2}), ("paper", {"steps": 8, "topic_steps": 0})],
)
def test_beta_warms_up_and_the_reported_loss_is_the_true_elbo(make_pair, tmp_path, preset, budget):
    seen, pair = [], make_pair(shaken=True, preset=preset)
    run = ppl.fit(*pair, TEXTS, out=tmp_path, callbacks=[seen.append], **budget, **QUICK)
    rising = [0, 0.25, 0.5, 0.75] + [1] * (sum(budget.values()) - 4)
    steps = [record for record in run.history if record["split"] == "train"]
    assert [step["beta_global"] for step in steps] == rising
    assert [step["beta_local"] for step in steps] == (rising if preset == "paper" else [1] * 10)
    for r in run.history:
        nats = (r["kl_global"] + r["kl_local"] - r["reconstruction"]) * r["documents"]
        assert r["loss"] == pytest.approx(nats / r["tokens"])
    written = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert seen == written == run.history == ppl.load(tmp_path).history


def test_every_model_sees_the_same_documents_and_never_the_held_out_ones(make_pair):
    runs = [ppl.fit(*make_pair(kind), TEXTS * 2, epochs=1, **QUICK) for kind in KINDS]
    assert len({tuple(record["tokens"] for record in records(run)) for run in runs}) == 1
    assert [len(trained_on(run.model)) for run in runs] == [38] * 3
    assert records(runs[0], "valid")[0]["documents"] == 4  # two texts, each with its copy


def test_the_best_validated_weights_load(make_pair, tmp_path):
    unlike = ["~#~#~#~#"]  # training on stories makes this less likely
    run = ppl.fit(
        *make_pair(ppl.LM),
        TEXTS,
        valid=unlike,
        steps=30,
        valid_every=3,
        out=tmp_path,
        precision="float32",
        **QUICK,
    )
    losses = [record["loss"] for record in records(run, "valid")]
    assert min(losses) < losses[-1] - 0.1
    for each in (run, ppl.load(tmp_path)):
        assert math.log(each.evaluate(unlike).perplexity) == pytest.approx(min(losses), abs=1e-4)


@pytest.mark.parametrize(
    ("model_class", "stop"),
    [
        (ppl.HTHVAE, "crash"),
        *((ppl.LM, stop) for stop in ("crash", signal.SIGINT, signal.SIGTERM)),
        pytest.param(ppl.HTHVAE, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(ppl.HTHVAE, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_equals_one_that_never_stopped(make_pair, tmp_path, model_class, stop):
    def fit(out, **options):
        return ppl.fit(*make_pair(model_class, dropout=0.1), TEXTS, out=tmp_path / out, **options)

    settings = {"steps": 14, "save_every": 5, "valid_every": 4, **QUICK}
    whole = fit("whole", **settings)
    if stop == "crash":
        with pytest.raises(RuntimeError, match="crash"):
            fit("parts", callbacks=[at_step(7, crash)], **settings)
    else:
        with pytest.warns(UserWarning, match="stopped at step 7"):
            fit("parts", callbacks=[at_step(7, lambda: signal.raise_signal(stop))], **settings)
    assert records(ppl.load(tmp_path / "parts"))[-1]["step"] == 7
    resumed = fit("parts", resume=True, progress=False, device="cpu")
    assert same_weights(weights(resumed), weights(whole))
    assert [r["loss"] for r in resumed.history] == [r["loss"] for r in whole.history]
    assert len((tmp_path / "parts/metrics.jsonl").read_text().splitlines()) == len(whole.history)
    assert trained_on(resumed.model) == trained_on(whole.model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The KL on validation")
@pytest.mark.parametrize("stage", ["topics", "decoder"])
def test_a_run_with_a_rate_resumes_exactly_in_either_stage(make_pair, tmp_path, stage):
    settings = {"steps": 6, "rate": 3, **QUICK}
    whole = ppl.fit(*make_pair(), TEXTS, **settings)
    stop = at_step(3, lambda: signal.raise_signal(signal.SIGINT), stage)
    with pytest.warns(UserWarning, match=f"step 3 of the stage {stage}"):
        ppl.fit(*make_pair(), TEXTS, out=tmp_path, callbacks=[stop], **settings)
    resumed = ppl.fit(*make_pair(), TEXTS, out=tmp_path, resume=True, progress=False, device="cpu")
    assert same_weights(weights(resumed), weights(whole))


def test_the_first_stage_never_runs_the_decoder_and_words_start_only_once(make_pair):
    model, guide = make_pair()
    before, calls = snapshot(model.decoder.lm), []
    model.decoder.lm.network.register_forward_hook(lambda *_: calls.append(1))
    run = ppl.fit(model, guide, TEXTS, steps=0, topic_steps=5, **QUICK)
    assert (len(records(run, stage="topics")), len(trained_on(model)), calls) == (5, 38, [])
    assert same_weights(snapshot(model.decoder.lm), before)
    table = snapshot(model.decoder.topics.words)
    again = ppl.fit(model, guide, stories(30, seed=5), steps=1, topic_steps=1, **QUICK)
    assert {record["stage"] for record in again.history} == {"topics", "decoder"}
    torch.testing.assert_close(snapshot(model.decoder.topics.words), table, atol=0.01, rtol=0)


def test_no_steps_leave_the_model_untrained_and_resuming_has_both_stages(make_pair, tmp_path):
    run = ppl.fit(*make_pair(), TEXTS, steps=0, out=tmp_path, **QUICK)
    assert same_weights(weights(run), weights(ppl.Run(*make_pair())))
    resumed = ppl.fit(*make_pair(), TEXTS, steps=2, out=tmp_path, resume=True, **QUICK)
    assert same_weights(weights(resumed), weights(ppl.fit(*make_pair(), TEXTS, steps=2, **QUICK)))


def test_resuming_with_a_difference_names_it_and_changes_nothing(make_pair, tmp_path):
    ppl.fit(*make_pair(), TEXTS, steps=2, out=tmp_path, **QUICK)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for pair, texts, options, message in [
        (make_pair(), TEXTS[1:], {}, "the training data was 40 documents"),
        (make_pair(), TEXTS, {"valid": ["Other."]}, "the validation data was held out"),
        (make_pair(), TEXTS, {"batch_size": 2}, "batch_size was 4, and is now 2"),
        (make_pair(local_dim=5), TEXTS, {}, "local_dim was 2, and is now 5"),
        (make_pair(ppl.HTVAE), TEXTS, {}, "model was ht-hvae, and is now ht-vae"),
    ]:
        with pytest.raises(ppl.InputError, match=message):
            ppl.fit(*pair, texts, out=tmp_path, resume=True, **options)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_out_overwrites_nothing_unasked_and_has_one_writer(make_pair, tmp_path):
    def fit(out, **options):
        return ppl.fit(*make_pair(ppl.LM), TEXTS, **{"steps": 1, "out": out} | QUICK | options)

    fit(tmp_path / "run")
    with pytest.raises(ppl.InputError, match="holds a run already"):
        fit(tmp_path / "run")
    with pytest.raises(ppl.InputError, match="files that are not a run's"):
        fit(tmp_path, overwrite=True)
    with pytest.raises(ppl.InputError, match="Another training"):
        fit(tmp_path / "new", callbacks=[lambda _: fit(tmp_path / "new", overwrite=True)])
    fit(tmp_path / "run", overwrite=True, steps=2)
    assert len(records(ppl.load(tmp_path / "run"))) == 2
    assert len(list(tmp_path.glob("run/snapshot-*"))) == 1


def test_a_failed_save_leaves_the_last_checkpoint(make_pair, tmp_path, monkeypatch):
    def full_disk(_, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    fill = at_step(3, lambda: monkeypatch.setattr(storage, "save_file", full_disk))
    with pytest.raises(OSError, match="No space"):
        ppl.fit(*make_pair(), TEXTS, steps=6, save_every=2, out=tmp_path, callbacks=[fill], **QUICK)
    assert ppl.load(tmp_path).history[-1]["step"] == 2
    assert len(list(tmp_path.glob("snapshot-*"))) == 1


def test_a_run_stays_whole_until_the_one_that_overwrites_it_saves(make_pair, tmp_path):
    settings = {"out": tmp_path, "overwrite": True, **QUICK}
    ppl.fit(*make_pair(ppl.LM), TEXTS, steps=3, **settings)
    before = (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(ZeroDivisionError):
        ppl.fit(*make_pair(ppl.LM), TEXTS, steps=1, callbacks=[lambda _: 1 / 0], **settings)
    assert (tmp_path / "metrics.jsonl").read_text() == before
    run = ppl.fit(*make_pair(ppl.LM), TEXTS, steps=2, save_every=1, **settings)
    (log,) = tmp_path.glob("metrics*")
    assert [*map(json.loads, log.read_text().splitlines())] == run.history


@pytest.mark.parametrize("fault", ['site "z_t"', "gradient of guide.global_head.mlp.4.bias"])
def test_what_is_not_finite_never_reaches_the_weights(make_pair, fault):
    model, guide = make_pair()
    bias, before = guide.global_head.mlp[-1].bias, {}

    def note_the_best(record):
        before.update(snapshot(model) if record.get("best") else {})

    def spoil():
        if "gradient" in fault:
            bias.register_hook(lambda gradient: gradient * math.nan)
        else:
            bias.data[0] = math.nan

    with pytest.raises(FloatingPointError, match=f"{fault} .* at step 3"):
        ppl.fit(model, guide, TEXTS, steps=5, callbacks=[note_the_best, at_step(2, spoil)], **QUICK)
    assert same_weights(snapshot(model), before)


def test_diverging_keeps_the_best_validated_weights(make_pair, tmp_path):
    model, guide = make_pair()
    spoil = at_step(3, lambda: guide.global_head.mlp[-1].bias.data.fill_(math.nan))
    with pytest.raises(FloatingPointError):
        ppl.fit(model, guide, TEXTS, valid_every=2, out=tmp_path, callbacks=[spoil], **QUICK)
    assert same_weights(snapshot(ppl.load(tmp_path, device="cpu").guide), snapshot(guide))  # no NaN


def test_a_loss_that_rises_and_stays_finite_is_reported(make_pair, recwarn):
    ppl.fit(*make_pair(ppl.LM), TEXTS, steps=6, **QUICK)
    assert not [each for each in recwarn if "rose" in str(each.message)]
    with pytest.warns(UserWarning, match="In the stage decoder the loss rose"):
        ppl.fit(*make_pair(ppl.LM), TEXTS, steps=6, **QUICK | {"learning_rate": 5})


def test_a_pretrained_encoder_does_not_decay_as_the_tables_do(make_pair, encoder):
    model, _ = make_pair()
    guide = MeanField(model, encoder=encoder, encoder_width=8)
    unused = guide.encoder.words.network.embeddings.token_type_embeddings.weight[1]
    before = unused.clone()
    settings = QUICK | {"valid_size": 0}  # or so large a step would be undone
    ppl.fit(model, guide, TEXTS, steps=0, topic_steps=1, encoder_learning_rate=1, **settings)
    torch.testing.assert_close(
        unused, before * (1 - 0.1 * 0.01)
    )  # the first step's rate is a tenth


def test_an_encoders_rate_is_refused_where_there_is_no_pretrained_one(make_pair):
    with pytest.raises(ppl.InputError, match="no pretrained encoder"):
        ppl.fit(*make_pair(), TEXTS, steps=1, encoder_learning_rate=1e-4, **QUICK)


def test_frozen_embeddings_stay_while_the_marker_trains(make_pair):
    model, guide = make_pair(freeze_embeddings=True)
    before = snapshot(model)
    ppl.fit(model, guide, TEXTS, steps=3, **QUICK)
    same = {name for name, now in model.state_dict().items() if torch.equal(now, before[name])}
    assert same == {f"decoder.lm.network.{name}.weight" for name in ("transformer.wte", "lm_head")}


def test_fit_leaves_pyros_store_and_torchs_stream_alone(make_pair):
    pair = make_pair()
    pyro.param("mine", torch.ones(1))
    state = torch.get_rng_state()
    ppl.fit(*pair, TEXTS, steps=2, **QUICK)
    assert list(pyro.get_param_store()) == ["mine"]
    assert torch.equal(torch.get_rng_state(), state)


def test_guides_that_cannot_be_trained_or_saved_are_refused(make_pair, tmp_path):
    class UsesTheStore(torch.nn.Module):
        def forward(self, batch):
            with pyro.plate("documents", len(batch)):
                pyro.sample("z_t", Normal(pyro.param("loc", torch.ones(3)), 1.0).to_event(1))
                each = Normal(torch.zeros(2), 1.0).to_event(1)
                pyro.sample("z", ppl.Padded(each, batch.sentence_mask))

    model, holder = make_pair()
    holder.model = model
    stock = pyro.infer.SVI(model, UsesTheStore(), pyro.optim.Adam({}), ppl.ELBO())
    stock.step(next(model.batches(TEXTS)))
    for guide, message in [(stock.guide, '"loc" is in neither'), (holder, "shares parameters")]:
        with pytest.raises(ppl.InputError, match=message):
            ppl.Run(model, guide).save(tmp_path)
    for guide, message in [
        (UsesTheStore(), '"loc" is in neither'),
        (holder, "shares parameters"),
        (lambda batch: None, "is an nn.Module"),
        (None, "needs the model's guide"),
    ]:
        with pytest.raises(ppl.InputError, match=message):
            ppl.fit(model, guide, TEXTS, steps=1, **QUICK)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_trains_resumes_scores_and_writes(make_pair, tmp_path):
    corpus = ppl.Corpus(TEXTS, ["A title"] * len(TEXTS))
    for steps in (2, 4):
        pair = make_pair(conditional=True)
        run = ppl.fit(*pair, corpus, steps=steps, out=tmp_path, resume=steps > 2, device="cuda")
    assert run.model.device.type == "cuda"
    svi = pyro.infer.SVI(run.model, run.guide, pyro.optim.Adam({"lr": 0.0}), ppl.ELBO())
    assert svi.step(next(run.model.batches(corpus))) > 0  # a backward pass in evaluation mode
    on_cpu = ppl.load(tmp_path, device="cpu").evaluate(corpus[:4], particles=64)
    assert run.evaluate(corpus[:4], particles=64).perplexity == pytest.approx(
        on_cpu.perplexity, rel=0.02
    )
    assert len(run.decode(run.posterior(corpus[:2]).z_t.mean, title="A title", seed=0)) == 2
