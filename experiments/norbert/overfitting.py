"""Where BERT overfits, on few sentences for many epochs: 1-Deep against stronger dropout.

All start from the pretrained BERT and train the same weights, so only the regulariser differs.
"""

from typing import Any, NamedTuple

import berts
import pandas as pd
import torch
from matplotlib.figure import Figure
from study import STYLES, Study, print_scores

import ppl_models as ppl
from ppl_models.models.norbert.batch import MaskedGroup


class Preset(NamedTuple):
    sentences: int
    words: int  # the most in a sentence
    steps: int
    same_holes: bool  # in every epoch, so that it overfits after few
    tested: int | None


class Result(NamedTuple):
    losses: pd.Series  # on validation, by step
    best: Any  # the scores of the weights with the lowest of them
    last: Any


PRESETS = {
    "smoke": Preset(40, 100, 2, True, 20),
    "cpu": Preset(2000, 10, 63 * 5, True, 800),
    "paper": Preset(2000, 100, 63 * 100, False, None),
}
RIVALS = {
    "BERT": {"layer": 1, "output": "read"},
    "dropout 0.2": {"layer": 1, "output": "read", "dropout": 0.2},
    "1-Deep": {"layer": 1},
}


def measure(study: Study, name: str) -> tuple[Any, ...]:
    preset, layer = PRESETS[study.preset], berts.PRESETS[study.preset]
    torch.manual_seed(0)
    model = ppl.NoRBERT(study.args.encoder, **RIVALS[name], **layer.gmvae)
    if preset.same_holes:
        collate = model.collate
        model.collate = lambda group: collate(MaskedGroup(group, group.policy, 0))
    train, valid, test = (
        ppl.Corpus(each for each in part if len(each.text.split()) <= preset.words)
        for part in study.sentences("snli")
    )
    train, test = ppl.Corpus(sorted(train, key=lambda each: each.digest)), test[: preset.tested]

    def score(model: Any) -> Any:  # this masking has more masks than low, and of the same kind
        return ppl.Run(model).evaluate(test, masking="b1")

    def last_scores() -> Any:
        return study.once(f"few sentences, {name}, last weights", lambda: score(model))

    def at_the_end(record: dict[str, Any]) -> None:  # before `fit` goes back to the best weights
        if (record["stage"], record["step"]) == ("fine-tuning", preset.steps):
            last_scores()

    run = study.run(
        f"few sentences, {name}",
        lambda: model,
        "snli",
        parts=(train[: preset.sentences], valid, test),
        first_steps=0,
        steps=preset.steps,
        learning_rate=1e-4,
        valid_size=192,
        callbacks=[at_the_end],
        **layer.gmvae_training,
    )
    history = pd.DataFrame(run.history).query("stage == 'fine-tuning' and split == 'valid'")
    return history.set_index("step").loss, score(run.model), last_scores()


def plot(results: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    panel = figure.subplots()
    for (name, result), style in zip(results.items(), STYLES, strict=False):
        panel.plot(result.losses, label=name, markersize=4, **style)
    panel.set(xlabel="step of fine-tuning", ylabel="validation loss, nats per mask")
    panel.legend()
    return figure


if __name__ == "__main__":
    study = Study(__doc__)
    results = {
        name: Result(*study.once(f"few sentences, {name}", lambda name=name: measure(study, name)))
        for name in RIVALS
    }
    for weights in ("last", "best"):
        print(f"The {weights} weights. ", end="")
        scored = {name: getattr(result, weights) for name, result in results.items()}
        print_scores(scored, ["masked_accuracy"])
    study.save("overfitting", plot(results))
