"""What the loop's records become: a progress bar, a metrics file and a summary."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from tqdm.auto import tqdm

from ppl_models import processes
from ppl_models.data.files import OutputFile, explaining_write_errors
from ppl_models.errors import counted
from ppl_models.train.best import Standing, score_of
from ppl_models.train.loop import Loop, Record

_RECENT = 20  # steps that the bar and the summary average over
_NOISE = 3  # nats a token, by which one batch may differ from another
_FEW_STEPS = 100
_LEAST_GAIN, _LEAST_GAIN_A_TOKEN = 0.5, 0.01  # nats


def summarise(history: Sequence[Record]) -> dict[str, Any]:
    """The last stage's totals, its recent losses, and its best validation."""
    last = [record for record in history if record["stage"] == history[-1]["stage"]]
    steps = [record for record in last if record["split"] == "train"]
    best = next((record for record in reversed(last) if record.get("best")), {})
    return {
        "stage": last[0]["stage"] if last else None,
        "steps": len(steps),
        "tokens": sum(record["tokens"] for record in steps),
        "seconds": sum(record["seconds"] for record in steps),
        **(_recent(steps) if steps else {"loss": None}),
        "best_step": best.get("step"),
        "valid_loss": best.get("loss"),
    }


def risen_losses(history: Sequence[Record]) -> Iterator[str]:
    """A message for each stage whose loss is ever not finite, or ends far above where it began."""
    steps = [record for record in history if record["split"] == "train"]
    for stage in dict.fromkeys(record["stage"] for record in steps):
        losses = [record["loss"] for record in steps if record["stage"] == stage]
        first, last = losses[0], median(losses[len(losses) // 2 :][-_RECENT:])
        if not all(map(math.isfinite, losses)):  # only a stage of the user's own lets that pass
            yield f"In the stage {stage} the loss was not always finite."
        elif last - first > max(abs(first) / 2, _NOISE):
            yield (
                f"In the stage {stage} the loss rose from {first:.3g} to {last:.3g}. Lower the "
                "learning rates, or if it is the KL that grew, raise beta."
            )


def failed_validations(history: Sequence[Record]) -> Iterator[str]:
    """A message if any validation had no finite score."""
    records = [record for record in history if record["split"] == "valid"]
    if failed := [record for record in records if score_of(record) == math.inf]:
        yield (
            f"The score was not finite in {len(failed)} of {counted(len(records), 'validation')}, "
            f"first at step {failed[0]['step']} of the stage {failed[0]['stage']}. Such weights "
            "never count as the best."
        )


def no_improvement(standing: Standing) -> Iterator[str]:
    """A message if the weights that training leaves are no better than those it was given."""
    advice = "Lower the learning rate, or train for longer."
    given = None if standing.given is None else score_of(standing.given)
    scores = [each for each in (standing.trained, standing.start) if each is not None]
    if standing.best_step == 0 and (standing.best_is_given or standing.trained is not None):
        which = "that it was given" if standing.best_is_given else "from before its last stage"
        yield (
            f"Training did not improve the validation score: it was {standing.best:.4g}, and "
            f"{scores[0]:.4g} at best afterwards. So it keeps the weights {which}. {advice}"
        )
    elif given is not None and standing.best is not None and standing.best > given:
        yield (
            f"The validation score is {standing.best:.4g}, which is worse than the {given:.4g} of "
            f"the model before training, when its latents or its layer were not in use. {advice}"
        )


def unused_latents(loop: Loop) -> Iterator[str]:
    """A message if a finished training, of more than a few steps, leaves its latents unused."""
    steps = sum(record["split"] == "train" for record in loop.history)
    if not loop.finished or steps < _FEW_STEPS or not loop.position.steps:
        return
    gain, tokens = getattr(loop.stage, "latent_gain", lambda: None)() or (math.inf, 0)
    if math.isnan(gain):
        yield "Whether the model uses its latents is unknown, since its likelihood was not finite."
    elif gain < max(_LEAST_GAIN, _LEAST_GAIN_A_TOKEN * tokens):
        yield (
            f"The model does not use its latents: a document's own make it only {gain:z.1f} nats "
            "likelier than the prior's do. Its posterior and steering will mean little. Train for "
            "longer, or if the model takes one, set a rate."
        )


def _recent(records: Sequence[Record]) -> dict[str, float]:
    steps = [record for record in records[-_RECENT:] if record["split"] == "train"]

    def mean(name: str, weight: str) -> float:
        return sum(r[name] * r[weight] for r in steps) / sum(r[weight] for r in steps)

    return {
        "loss": mean("loss", "tokens"),
        **{name: mean(name, "documents") for name in steps[-1] if name.startswith("kl_")},
        "tokens_per_second": sum(r["tokens"] for r in steps) / sum(r["seconds"] for r in steps),
    }


def progress_bar(**options: Any) -> tqdm:
    """On standard error. In a log file it is redrawn seldom. Only the first process has one."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    options["disable"] = options.get("disable") or not processes.is_first()
    return tqdm(mininterval=0.5 if live else 30, miniters=0, **options)


class TrainingBar:
    """A callback that shows the budget used, the loss, each level's KL and the speed."""

    def __init__(self, loop: Loop, shown: bool) -> None:
        self.loop, self.stage = loop, loop.stage
        layout = "{percentage:3.0f}%|{bar:8}| {elapsed}<{remaining} {desc}"
        self.bar = progress_bar(
            total=1.0, initial=loop.progress, bar_format=layout, disable=not shown
        )

    def __call__(self, record: Record) -> None:
        if self.bar.disable:
            return
        if self.stage is not self.loop.stage:
            self.stage = self.loop.stage
            self.bar.reset()
        if record["split"] == "valid":
            if self.stage is self.loop.stages[-1]:  # an earlier one's would fill the screen
                given = " (the weights from before all stages)" * ("given" in record)
                self.bar.write(f"validation at {_describe(record, record)}{given}", file=sys.stderr)
            return
        recent = _recent([r for r in self.loop.history[-_RECENT:] if r["stage"] == record["stage"]])
        speed = f", {recent['tokens_per_second']:,.0f} tokens/s"
        self.bar.set_description_str(_describe(record, recent) + speed, refresh=False)
        self.bar.update(self.loop.progress - self.bar.n)

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.n = self.loop.progress
        self.bar.close()


def _describe(record: Record, metrics: Record) -> str:
    levels = [
        f"{name[3:]} {value:.2f}" for name, value in metrics.items() if name.startswith("kl_")
    ]
    kl = f", KL {' '.join(levels)}" if levels else ""
    return f"{record['stage']} step {record['step']}: loss {metrics['loss']:.3f}{kl}"


class MetricsFile:
    """A callback that adds each record to a JSON Lines file, which starts as `history`."""

    def __init__(self, path: Path, history: Sequence[Record]) -> None:
        self.path = path
        OutputFile(path, True).write_text("".join(json.dumps(record) + "\n" for record in history))

    def __call__(self, record: Record) -> None:
        with explaining_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
