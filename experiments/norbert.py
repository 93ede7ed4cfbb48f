"""The GMVAE layer as a regulariser of BERT, and inside a seq2seq model."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

import ppl_models as ppl
from experiments.corpora import sentences
from experiments.measures import interval
from experiments.study import Rows, Study, kept

# A layer that only reads changes no answer, and freezes the same weights as one that writes.
READS = {"output": "read"}
NO_GMVAE = {"gmvae_steps": 0, "gmvae_documents": 16}
REGULARISERS = {
    "the usual dropout of 0.1": READS,
    "a dropout of 0.2": READS | {"dropout": 0.2},
    "the layer (1-Deep)": {},
}


class Overfitted(NamedTuple):
    losses: pd.Series  # on validation, by step
    best: pd.DataFrame  # test scores of the weights that had the lowest of them
    last: pd.DataFrame


def regulariser(study: Study) -> Rows:
    found = {name: overfitted(study, name) for name in REGULARISERS}
    baseline, rows = found["the usual dropout of 0.1"].last, []
    for name, (losses, best, last) in found.items():
        for scores, step in ((last, losses.index[-1]), (best, losses.idxmin())):
            row = {
                "regulariser": name if scores is last else "the same, stopped early",
                "step": str(step),
                "validation loss": f"{losses[step]:.2f}",
            }
            rows.append(row | _accuracy_cells(scores, baseline))
    return rows


def seq2seq(study: Study) -> Rows:
    baseline = with_layer(study, "none")
    return [
        {"layer": f"`{layer}`", **_accuracy_cells(with_layer(study, layer), baseline)}
        for layer in ("none", "states", "contexts")
    ]


@kept
def overfitted(study: Study, name: str) -> Overfitted:
    """Many epochs over few sentences, from the pretrained BERT."""
    train, valid, test = sentences(study, "snli")
    count, steps, tested = study.sized((160, 160, 1000), trial=(16, 2, 8), paper=(500, 3000, 10**4))
    small, base = "distilbert/distilbert-base-uncased", "google-bert/bert-base-uncased"
    torch.manual_seed(0)
    model = ppl.NoRBERT(study.sized(small, trial=small, paper=base), layer=1, **REGULARISERS[name])
    last = []

    def scores() -> pd.DataFrame:
        return ppl.Run(model).evaluate(test[:tested], masking="b1").per_document

    def at_the_end(record: dict[str, Any]) -> None:  # before `fit` goes back to the best weights
        if (record["stage"], record["step"], record["split"]) == ("fine-tuning", steps, "train"):
            last.append(scores())

    run = ppl.fit(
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
        valid_every=max(1, steps // 10),
        callbacks=[at_the_end],
        **(NO_GMVAE if "output" in REGULARISERS[name] else _gmvae_budget(study)),
    )
    history = pd.DataFrame(run.history).query("stage == 'fine-tuning' and split == 'valid'")
    return Overfitted(history.set_index("step").loss, scores(), last[0])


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


def _lstm_budget(study: Study, steps: int) -> dict[str, Any]:
    budget = study.sized({"steps": steps}, trial={"steps": 2}, paper={"epochs": 30})
    return budget | {"first_steps": 0, "batch_size": 32, "masking": "b2"}


def _gmvae_budget(study: Study) -> dict[str, int]:
    steps, documents = study.sized((200, 3000), trial=(2, 16), paper=(240_000, 29_000))
    return {"gmvae_steps": steps, "gmvae_documents": documents}


def _accuracy_cells(scores: pd.DataFrame, baseline: pd.DataFrame) -> dict[str, str]:
    def percent(right: Any, masks: Any) -> float:
        return 100 * right.sum() / masks.sum()

    cells = {"masks right, %": f"{percent(scores.masked_correct, scores.masked):.1f}"}
    if not scores.equals(baseline):
        gained = scores.masked_correct - baseline.masked_correct
        cells["minus the first row's"] = interval(percent, gained, scores.masked, style="+.1f")
    return cells
