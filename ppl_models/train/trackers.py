"""The loop's records, sent to TensorBoard or Weights & Biases.

Accelerate's trackers would first fix its state for the whole process. Only the first process
tracks, so it would then disagree with the others about how they train.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from ppl_models.errors import InputError
from ppl_models.train.snapshots import TRACKED
from ppl_models.train.state import Record, steps_in

Writer = Callable[[dict[str, float], int], None]  # takes figures by name, and their step


def require_tracker(name: str, folder: Path | None) -> None:
    if find_spec(name) is None:
        raise InputError(f"To track with {name}, first run: pip install {name}")
    if folder is None:
        raise InputError("A tracker's files go in the run's folder. Pass out.")


class Tracker(ExitStack):
    """A callback. Its steps count on through the stages, and from those in `history`."""

    def __init__(self, name: str, folder: Path, history: Sequence[Record]) -> None:
        super().__init__()
        self.name, self.folder, self.steps = name, folder, len(steps_in(history))

    def __enter__(self) -> Self:
        (self.folder / TRACKED).mkdir(exist_ok=True)
        if self.name == "tensorboard":
            self.write = self.enter_context(_tensorboard(self.folder, self.steps))
        else:
            self.write = self.enter_context(_wandb(self.folder))
        return self

    def __call__(self, record: Record) -> None:
        stage, split = record.pop("stage"), record.pop("split")
        if split == "train":
            self.steps += 1
        prefix = f"{stage}/{'given' if record.pop('given', False) else split}"
        self.write({f"{prefix}/{key}": float(value) for key, value in record.items()}, self.steps)


@contextmanager
def _tensorboard(folder: Path, steps: int) -> Iterator[Writer]:
    from torch.utils.tensorboard import SummaryWriter

    def write(figures: dict[str, float], step: int) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # purge_step hides what was logged after the checkpoint, or by a run that was overwritten.
    with SummaryWriter(folder / TRACKED, purge_step=steps + 1) as writer:
        yield write


@contextmanager
def _wandb(folder: Path) -> Iterator[Writer]:
    import wandb

    project = os.getenv("WANDB_PROJECT", "ppl-models")
    with wandb.init(project=project, name=folder.resolve().name, dir=folder / TRACKED) as run:
        yield lambda figures, step: run.log(figures, step=step)
