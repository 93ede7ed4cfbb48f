"""The callbacks that show a training: a progress bar, and a file of its records."""

import json
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from ppl_models.data.files import OutputFile, explaining_write_errors
from ppl_models.progress import progress_bar
from ppl_models.train.state import Record, steps_in

_RECENT = 20  # steps that the bar and the summary average over
_STEPS_FOR_AN_ESTIMATE = 3


def summarise(history: Sequence[Record]) -> dict[str, Any]:
    """The last stage's totals, its recent losses, and its best validation."""
    last = [record for record in history if record["stage"] == history[-1]["stage"]]
    steps = steps_in(last)
    best = next((record for record in reversed(last) if record.get("best")), {})
    return {
        "stage": last[0]["stage"] if last else None,
        "steps": len(steps),
        "tokens": sum(record["tokens"] for record in steps),
        "seconds": sum(record["seconds"] for record in steps),
        **(_means(steps[-_RECENT:]) if steps else {"loss": None}),
        "best_step": best.get("step"),
        "valid_loss": best.get("loss"),
    }


def _means(steps: Sequence[Record]) -> dict[str, float]:
    def mean(name: str, weight: str) -> float:
        return sum(r.get(name, 0) * r[weight] for r in steps) / max(
            sum(r[weight] for r in steps), 1
        )

    return {
        "loss": mean("loss", "tokens"),
        **{name: mean(name, "documents") for name in steps[-1] if name.startswith("kl_")},
        "tokens_per_second": sum(r["tokens"] for r in steps) / sum(r["seconds"] for r in steps),
    }


class TrainingBar:
    """Shows how far a stage has come, the time that it has left, its loss, its KL and its speed.

    It also prints the validations of `last_stage`. An earlier stage's would fill the screen.
    """

    def __init__(self, last_stage: str) -> None:
        self.last_stage, self.steps = last_stage, deque[Record](maxlen=_RECENT)
        self.first = (0.0, 0.0, 0)  # the time, progress and step at this stage's first record
        self.bar = progress_bar(total=1.0, bar_format="{percentage:3.0f}%|{bar:8}| {elapsed}{desc}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def __call__(self, record: Record) -> None:
        if self.bar.disable:
            return
        if record["split"] == "train":
            self._show_step(record)
        elif record["stage"] == self.last_stage:
            which = " (the weights from before all stages)" if "given" in record else ""
            self.bar.write(f"validation at {_describe(record, record)}{which}", file=sys.stderr)

    def _show_step(self, record: Record) -> None:
        if not self.steps or self.steps[-1]["stage"] != record["stage"]:
            self.steps.clear()
            self.first = (time.monotonic(), record["progress"], record["step"])
        self.steps.append(record)
        recent, left = _means(self.steps), self._time_left(record)
        speed = f"{recent['tokens_per_second']:,.0f} tokens/s"
        self.bar.set_description_str(f"<{left} {_describe(record, recent)}, {speed}", refresh=False)
        self.bar.update(record["progress"] - self.bar.n)

    def _time_left(self, record: Record) -> str:
        """From the pace since the stage's first step, which leaves out all that sets it up."""
        began, progress, step = self.first
        if record["step"] - step < _STEPS_FOR_AN_ESTIMATE or record["progress"] <= progress:
            return "?"
        pace = (time.monotonic() - began) / (record["progress"] - progress)
        return self.bar.format_interval(pace * (1 - record["progress"]))


def _describe(record: Record, figures: Record) -> str:
    kl = [f"{name[3:]} {value:.2f}" for name, value in figures.items() if name.startswith("kl_")]
    described = f"{record['stage']} step {record['step']}: loss {figures['loss']:.3f}"
    return f"{described}, KL {' '.join(kl)}" if kl else described


class MetricsFile:
    """Adds each record to a JSON Lines file, which starts as `history`."""

    def __init__(self, path: Path, history: Sequence[Record]) -> None:
        self.path = path
        OutputFile(path, True).write_text("".join(json.dumps(record) + "\n" for record in history))

    def __call__(self, record: Record) -> None:
        with explaining_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
