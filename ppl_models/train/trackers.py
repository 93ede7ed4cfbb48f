"""The loop's records, sent to TensorBoard or Weights & Biases.

Accelerate's trackers would first fix its state for the whole process. Only the first process
tracks, so it would then disagree with the others about how they train.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ppl_models.errors import InputError
from ppl_models.train.loop import Callback, Record
from ppl_models.train.snapshots import TRACKED

Writer = Callable[[dict[str, float], int], None]  # takes figures by name, and their step


def require_tracker(name: str, folder: Path | None) -> None:
    if find_spec(name) is None:
        raise InputError(f"To track with {name}, first run: pip install {name}")
    if folder is None:
        raise InputError("A tracker's files go in the run's folder. Pass out.")


@contextmanager
def tracking(name: str, folder: Path, history: Sequence[Record]) -> Iterator[Callback]:
    """A callback. Its steps count on through the stages, and from those in `history`."""
    steps = sum(record["split"] == "train" for record in history)
    (folder / TRACKED).mkdir(exist_ok=True)

    def log(record: Record) -> None:
        nonlocal steps
        steps += record["split"] == "train"
        stage, split = record.pop("stage"), record.pop("split")
        prefix = f"{stage}/{'given' if record.pop('given', False) else split}"
        write({f"{prefix}/{key}": float(value) for key, value in record.items()}, steps)

    with _tensorboard(folder, steps) if name == "tensorboard" else _wandb(folder) as write:
        yield log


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
