import re
import signal

import pytest
import torch
from sacrebleu import corpus_bleu
from transformers import AutoModelForMaskedLM

import ppl_models as ppl
from helpers import same_weights, save_masked_lm, snapshot, stories
from ppl_models.models.norbert.batch import MaskedGroup

TEXTS, HELD_OUT = stories(230)[:200], stories(230)[200:]
GMVAE = {"hidden": 8, "components": 2}
QUIET = {"progress": False}
SHORT = {"steps": 3, "gmvae_steps": 3, "batch_size": 8, **QUIET}
LAYERS = [1, 2, "top", "code", "states", "contexts"]


@pytest.fixture
def build(bert):
    def build(layer, **options):
        torch.manual_seed(0)
        if layer in ("code", "states", "contexts"):
            return ppl.Seq2Seq(TEXTS, layer=layer, lstm_width=32, **GMVAE, **options)
        return ppl.NoRBERT(bert, layer=layer, **GMVAE, **options)

    return build


def holes(model, policy="medium"):
    return model.collate(MaskedGroup(ppl.Corpus(HELD_OUT), policy, 0))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_the_likelihood_is_transformers_own_and_the_layer_is_after_attention(tmp_path, kind):
    folder = save_masked_lm(tmp_path, kind)
    model, stock = (
        ppl.NoRBERT(folder, layer=2, **GMVAE),
        AutoModelForMaskedLM.from_pretrained(folder),
    )
    batch = holes(model.eval(), "bert")
    labels = batch.targets.masked_fill(~batch.masked, -100)
    wanted = stock(batch.inputs, batch.attention_mask, labels=labels, output_hidden_states=True)
    loss = ppl.ELBO().loss(model, lambda _: None, batch) / batch.token_count
    assert loss == pytest.approx(wanted.loss.item(), rel=1e-5)

    fed, seen, top = [], [], []
    names = {"distilbert": "distilbert.transformer.layer.1.ffn"}
    feed_forward = stock.get_submodule(names.get(kind, f"{kind}.encoder.layer.1.intermediate"))
    feed_forward.register_forward_pre_hook(lambda _, given: fed.append(given[0]))
    stock(batch.inputs, batch.attention_mask)
    model.layer_inputs([batch], seen.append)
    model.with_layer("top").layer_inputs([batch], top.append)
    torch.testing.assert_close(seen[0].x, fed[0][batch.attention_mask])
    torch.testing.assert_close(top[0].x, wanted.hidden_states[-1][batch.attention_mask])

    longest = " ".join(["a"] * model.tokenizer.room)
    assert len(ppl.Run(model).impute([longest[:-1] + "[MASK]"], **QUIET)) == 1
    with pytest.raises(ppl.InputError, match="row 1 has more than"):
        ppl.Run(model).impute(["a [MASK]", longest + " [MASK]"])


@pytest.mark.parametrize("layer", LAYERS)
def test_the_weights_below_stay_bit_identical_and_do_no_backward_work(build, layer, tmp_path):
    model, at_the_start, reached = build(layer), {}, []
    below = {1: ".layer.0.attention", 2: ".layer.1.attention", "top": ".layer.2."}.get(
        layer, "encoder."
    )
    names = [name for name, _ in model.network.named_parameters()]
    last = max(at for at, name in enumerate(names) if below in name)

    def watch(record):
        if record["stage"] == "gmvae" and not at_the_start:
            at_the_start.update(snapshot(model.network))
            model.network.get_parameter(names[last]).register_hook(reached.append)

    run = ppl.fit(model, None, TEXTS, callbacks=[watch], out=tmp_path / "run", **SHORT)
    assert [*{r["stage"]: None for r in run.history}] == ["network", "gmvae", "fine-tuning"]
    now = snapshot(model.network)
    same = [name for name in names if torch.equal(now[name], at_the_start[name])]
    assert [name for name in same if "key.bias" not in name] == [
        name for name in names[: last + 1] if "key.bias" not in name
    ]
    assert not reached
    scores = run.evaluate(HELD_OUT, **QUIET)
    assert 0.3 < scores.explained_variance < 1
    assert ppl.load(tmp_path / "run").evaluate(HELD_OUT, **QUIET) == scores
    batch = holes(model)
    assert not torch.equal(model.states(batch), model.states(batch))
    with model.giving("mean"):
        assert torch.equal(model.states(batch), model.states(batch))


def test_the_baseline_sees_the_same_batches_and_can_share_its_first_stage(build):
    runs = [ppl.fit(build(layer), None, TEXTS, **SHORT) for layer in ("none", 1)]
    plain, deep = ([r for r in run.history if r["stage"] != "gmvae"] for run in runs)
    assert [r["tokens"] for r in plain] == [r["tokens"] for r in deep]
    assert [r["loss"] for r in plain[:3]] == [r["loss"] for r in deep[:3]]
    other = runs[1].model.with_layer(3, **GMVAE)
    batch = holes(other)
    assert torch.equal(other.states(batch), other.states(batch))  # it has lost the old layer
    assert not torch.equal(runs[1].model.states(batch), runs[1].model.states(batch))
    assert ppl.fit(other, None, TEXTS, **SHORT | {"first_steps": 0}).history[0]["stage"] == "gmvae"


@pytest.mark.filterwarnings("ignore:Training was stopped")
@pytest.mark.parametrize("layer", [1, "states"])
def test_it_resumes_in_each_stage(build, layer, tmp_path):
    whole = ppl.fit(build(layer), None, TEXTS, **SHORT)
    stops = [("network", 2), ("network", 3), ("gmvae", 1), ("gmvae", 3), ("fine-tuning", 1), None]
    for number, stop in enumerate(stops):

        def interrupt(record, stop=stop):
            if (record["stage"], record["step"]) == stop and record["split"] == "train":
                signal.raise_signal(signal.SIGINT)

        folder = {"out": tmp_path / "run", "resume": number > 0}
        run = ppl.fit(build(layer), None, TEXTS, callbacks=[interrupt], **folder, **SHORT)
        assert stop in (None, (run.history[-1]["stage"], run.history[-1]["step"]))
    assert same_weights(snapshot(whole.model), snapshot(run.model))


@pytest.mark.parametrize("layer", ["code", "states", "contexts"])
def test_seq2seq_writes_what_it_scores_whatever_the_padding(build, layer):
    model = ppl.fit(build(layer), None, TEXTS, **SHORT).model
    batch, network = holes(model), model.network
    logits, targets = [], iter(batch.targets.T)

    def forced(scores):
        logits.append(scores)
        return next(targets)

    with model.giving("mean"):
        whole = network.head(model.states(batch))
        written = network.rewrite(batch.inputs, batch.attention_mask, forced)
        shortest = int(batch.attention_mask.sum(1).argmin())
        alone = model.states(model.collate(MaskedGroup([batch.documents[shortest]], "medium", 0)))[
            0
        ]
    assert written == [model.tokenizer.tokens(each).tolist() for each in batch.documents]
    mask = batch.attention_mask
    torch.testing.assert_close(torch.stack(logits, 1)[mask], whole[mask], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        network.head(alone), whole[shortest, : len(alone)], atol=1e-4, rtol=0
    )


def test_seq2seq_with_attention_learns_to_copy_and_to_fill():
    model = ppl.Seq2Seq(TEXTS, attention=True, layer="none", lstm_width=32, lstm_layers=1, **GMVAE)
    both = {"masking": "low", "valid_size": 0, **QUIET}
    ppl.fit(model, None, TEXTS, first_steps=0, steps=150, learning_rate=1e-2, **both)
    run = ppl.fit(model.with_layer("contexts"), None, TEXTS, steps=20, gmvae_steps=0, **both)
    short = sorted({each.split(". ")[0].rstrip(".") + "." for each in TEXTS})
    assert run.evaluate(short[::10], **QUIET).accuracy > 0.8
    (filled,) = run.impute(["The old [MASK] paints the red [MASK]."], **QUIET)
    assert filled.text == "The old sailor paints the red door."


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_impute_gives_the_networks_probabilities_and_keeps_the_rest_as_typed(tmp_path, kind):
    folder = save_masked_lm(tmp_path, kind)
    run, stock = (
        ppl.Run(ppl.NoRBERT(folder, layer="none")),
        AutoModelForMaskedLM.from_pretrained(folder),
    )
    typed = "The  CAT,\tcafé 🙂 [mask] a <MASK>!  [SEP]"
    first, untouched = run.impute([typed, "No hole."], top=500, **QUIET)
    one, other = (words[0][0] for words in first.alternatives)
    assert first.text == f"The  CAT,\tcafé 🙂 {one} a {other}!  [SEP]"
    assert untouched.text == "No hole."

    tokenizer = run.model.network.tokenizer
    (words,) = run.impute(["The cat [MASK] a boat."], top=500, **QUIET)[0].alternatives
    ids = tokenizer("The cat paints a boat.", return_tensors="pt").input_ids
    ids[0, 3] = tokenizer.mask_token_id
    chosen = [tokenizer(f" {word}", add_special_tokens=False).input_ids for word, _ in words]
    wanted = stock(ids).logits[0, 3, [token for (token,) in chosen]].softmax(0)
    assert [share for _, share in words] == pytest.approx(wanted.tolist(), abs=1e-5)
    assert {"paints", "boat"} <= dict(words).keys()
    assert not {"##ly", "[UNK]"} & dict(words).keys()
    samples = run.impute(["The cat [MASK] a boat."], samples=2000, **QUIET)
    share = sum(each.text.split()[2] == words[0][0] for each in samples) / 2000
    assert share == pytest.approx(words[0][1], abs=0.025)


def test_scores_are_those_of_the_texts(build):
    run = ppl.fit(
        build("none"), None, TEXTS, steps=50, learning_rate=5e-3, masking="medium", **QUIET
    )
    scores = run.evaluate(HELD_OUT, masking="medium", **QUIET)
    stock, batch = run.model.network.network, holes(run.model)
    own = batch.attention_mask & (batch.targets > 4)
    right = (
        stock(batch.inputs, batch.attention_mask).logits[..., 5:].argmax(-1) + 5 == batch.targets
    )
    assert scores.accuracy == pytest.approx(right[own].float().mean().item())
    assert scores.masked_accuracy == pytest.approx(right[batch.masked].float().mean().item())
    assert scores.copy_accuracy == pytest.approx(1 - scores.masked / scores.tokens)
    texts = scores.texts
    assert scores.bleu == pytest.approx(corpus_bleu([*texts.written], [[*texts.reference]]).score)
    untrained = ppl.Run(build("none"))
    for estimate, low, high in scores.against(
        untrained.evaluate(HELD_OUT, masking="medium")
    ).values():
        assert 0 < low < estimate < high
    with pytest.raises(ppl.InputError, match="same tokens and masks"):
        scores.against(run.evaluate(HELD_OUT, masking="medium", seed=1))


def test_a_word_stays_a_word_and_never_fuses_with_another(build):
    run = ppl.Run(build("none"))
    typed = run.impute(["The cat[MASK] [MASK]"], samples=50, **QUIET)
    assert all(re.fullmatch(r"The cat\. \w+", each.text) for each in typed)
    hidden = run.impute(["red.door.cat paints."], masking="high", samples=50, **QUIET)
    assert all(re.fullmatch(r"\w+\.\w+\.\w+ \w+\.", each.text) for each in hidden)


@pytest.mark.parametrize("budget", [{"minutes": 1e-5}, {"steps": 0, "gmvae_steps": 2}])
def test_the_layer_goes_in_however_small_the_budget(build, budget):
    assert ppl.fit(build("top"), None, TEXTS, **budget, **QUIET).model.has_active_layer


def test_a_later_fit_trains_the_gmvae_on_and_does_not_start_it_again(build):
    model = ppl.fit(build(1), None, TEXTS, **SHORT | {"gmvae_steps": 10}).model
    centre = model.layer.model.standard.mean.clone()
    for first_steps, stages in ((0, 2), (2, 3)):
        run = ppl.fit(model, None, TEXTS, steps=1, first_steps=first_steps, **QUIET)
        assert torch.equal(model.layer.model.standard.mean, centre)
        assert len({record["stage"] for record in run.history}) == stages
