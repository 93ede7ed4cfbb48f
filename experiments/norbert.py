"""The GMVAE layer as a regulariser of BERT, at its top, and inside a seq2seq model."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro
import torch

import ppl_models as ppl
from experiments.corpora import sentences
from experiments.measures import interval, share
from experiments.study import Rows, Study, kept

# A layer that only reads changes no answer, and freezes the same weights as one that writes.
READS = {"output": "read"}
NO_GMVAE = {"gmvae_steps": 0, "gmvae_documents": 16}
REGULARISERS = {
    "the usual dropout of 0.1": READS,
    "a dropout of 0.2": READS | {"dropout": 0.2},
    "the layer (1-Deep)": {},
}


class Stopped(NamedTuple):
    step: int
    losses: np.ndarray  # each validation sentence's, in nats
    scores: pd.DataFrame  # of the test sentences


def regulariser(study: Study) -> Rows:
    rows, tested, (first, _) = [], [], overfitted(study, "the usual dropout of 0.1")
    for name in REGULARISERS:
        labels = (name, "the same, stopped early")
        for label, (step, losses, scores) in zip(labels, overfitted(study, name), strict=True):
            row = {"regulariser": label, "step": str(step), "loss": f"{losses.mean():.2f}"}
            if rows:
                row["minus the first row's loss"] = interval(
                    np.mean, losses - first.losses, style="+.2f"
                )
            rows.append(row)
            tested.append(scores)
    return _with_accuracy(rows, tested)


def top(study: Study) -> Rows:
    """Whether a layer at the top costs accuracy, and how much it varies the answers."""
    _, _, test = sentences(study, "snli")
    runs = {"BERT": with_top(study, "read"), "with the layer": with_top(study, "sample")}
    rows, scores = [], []
    for name, folder in runs.items():
        run = ppl.load(folder)
        scores.append(run.evaluate(test[: study.sized(1600, trial=8)], masking="b1").per_document)
        row = {"model": name}
        masked = run.impute(test[: study.sized(200, trial=8)], masking="b1")
        templates = [each.template for each in masked if "[MASK]" in each.template]
        for temperature in (0, 0.2):
            texts = [e.text for e in run.impute(templates, samples=2, temperature=temperature)]
            differ = np.not_equal(texts[::2], texts[1::2])
            row[f"two samples differ at a temperature of {temperature}"] = share(differ)
        rows.append(row)
    return _with_accuracy(rows, scores)


def seq2seq(study: Study) -> Rows:
    layers = ("none", "states", "contexts")
    rows = [{"layer": f"`{layer}`"} for layer in layers]
    return _with_accuracy(rows, [with_layer(study, layer) for layer in layers])


@kept
def overfitted(study: Study, name: str) -> tuple[Stopped, Stopped]:
    """Many epochs over few sentences: the last weights, and those that validated best."""
    train, valid, test = sentences(study, "snli")
    count, steps, tested = study.sized((160, 120, 800), trial=(16, 2, 8), paper=(500, 3000, 10**4))
    torch.manual_seed(0)
    model = ppl.NoRBERT(_bert(study), layer=1, **REGULARISERS[name])
    batches, losses, last = [], {}, []

    def scores() -> pd.DataFrame:
        return ppl.Run(model).evaluate(test[:tested], masking="b1").per_document

    def nats(model: Any, guide: None, batch: Any) -> torch.Tensor:
        trace = pyro.poutine.trace(model).get_trace(batch)
        trace.compute_log_prob()
        batches.append(-trace.nodes["tokens"]["log_prob"].cpu())
        return batches[-1]

    def note(record: dict[str, Any]) -> None:
        if "nats" in record:
            losses[record["step"]] = torch.cat(batches).numpy()
            batches.clear()
        if "nats" in record and record["step"] == steps:  # before `fit` returns to the best weights
            last.append(scores())

    ppl.fit(
        model,
        None,
        train[:count],
        valid=valid,
        first_steps=0,
        steps=steps,
        batch_size=16,
        learning_rate=2e-4,
        masking="b1",
        valid_size=128,
        valid_every=max(1, steps // 6),
        metrics={"nats": nats},
        callbacks=[note],
        **(NO_GMVAE if "output" in REGULARISERS[name] else _gmvae_budget(study)),
    )
    best = min(losses, key=lambda step: losses[step].mean())
    return Stopped(steps, losses[steps], last[0]), Stopped(best, losses[best], scores())


@kept
def fine_tuned(study: Study) -> Path:
    train, _, _ = sentences(study, "snli")
    torch.manual_seed(0)
    model = ppl.NoRBERT(_bert(study), layer="none")
    return study.fit("bert", model, None, train, **_bert_budget(study, 100))


@kept
def with_top(study: Study, output: str) -> Path:
    """Both go on from one model, with the same batches and masks."""
    train, _, _ = sentences(study, "snli")
    torch.manual_seed(1)
    model = ppl.load(fine_tuned(study)).model.with_layer("top", output=output)
    settings = _bert_budget(study, 50) | (NO_GMVAE if output == "read" else _gmvae_budget(study))
    return study.fit(f"bert whose top gives {output}", model, None, train, seed=1, **settings)


@kept
def without_layer(study: Study) -> Path:
    train, valid, _ = sentences(study, "multi30k")
    torch.manual_seed(0)
    sizes = study.sized({"lstm_width": 128}, trial={"lstm_width": 8}, paper={"preset": "paper"})
    model = ppl.Seq2Seq(train, attention=True, layer="none", **sizes)
    return study.fit("seq2seq", model, None, train, valid=valid, **_lstm_budget(study, 900))


@kept
def with_layer(study: Study, layer: str) -> pd.DataFrame:
    """All go on from one model, with the same batches and masks."""
    train, valid, test = sentences(study, "multi30k")
    torch.manual_seed(1)
    placed = {"layer": "contexts", **READS} if layer == "none" else {"layer": layer}
    model = ppl.load(without_layer(study)).model.with_layer(**placed)
    settings = _lstm_budget(study, 200) | (NO_GMVAE if layer == "none" else _gmvae_budget(study))
    run = ppl.fit(model, None, train, valid=valid, seed=1, **settings)
    return run.evaluate(test, masking="b2").per_document


def _bert(study: Study) -> str:
    small, base = "distilbert/distilbert-base-uncased", "google-bert/bert-base-uncased"
    return study.sized(small, trial=small, paper=base)


def _bert_budget(study: Study, steps: int) -> dict[str, Any]:
    budget = study.sized({"steps": steps}, trial={"steps": 2}, paper={"epochs": 4})
    return budget | {"first_steps": 0, "batch_size": 16, "masking": "b1", "valid_size": 0}


def _lstm_budget(study: Study, steps: int) -> dict[str, Any]:
    budget = study.sized({"steps": steps}, trial={"steps": 2}, paper={"epochs": 30})
    return budget | {"first_steps": 0, "batch_size": 32, "masking": "b2"}


def _gmvae_budget(study: Study) -> dict[str, int]:
    steps, documents = study.sized((200, 3000), trial=(2, 16), paper=(240_000, 29_000))
    return {"gmvae_steps": steps, "gmvae_documents": documents}


def _with_accuracy(rows: Rows, scores: list[pd.DataFrame]) -> Rows:
    """Add each row's accuracy, and how it differs from the first row's."""

    def percent(right: Any, masks: Any) -> float:
        return 100 * right.sum() / masks.sum()

    for row, own in zip(rows, scores, strict=True):
        row["masks right, %"] = f"{percent(own.masked_correct, own.masked):.1f}"
    for row, own in zip(rows[1:], scores[1:], strict=True):
        gained = own.masked_correct - scores[0].masked_correct
        row["minus the first row's"] = interval(percent, gained, own.masked, style="+.1f")
    return rows
