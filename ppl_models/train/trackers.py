"""The loop's records, sent to TensorBoard or Weights & Biases by Accelerate's trackers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ppl_models.errors import InputError
from ppl_models.train.loop import Callback, Record
from ppl_models.train.snapshots import TRACKED


def require_tracker(name: str, folder: Path | None) -> None:
    if missing := [package for package in ("accelerate", name) if find_spec(package) is None]:
        raise InputError(f"To track with {name}, first run: pip install {' '.join(missing)}")
    if folder is None:
        raise InputError("A tracker's files go in the run's folder. Pass out.")


@contextmanager
def tracking(name: str, folder: Path, history: Sequence[Record]) -> Iterator[Callback]:
    """A callback. Its steps count on through the stages, and from those in `history`."""
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    PartialState()  # its trackers' logger needs one
    steps = sum(record["split"] == "train" for record in history)
    (folder / TRACKED).mkdir(exist_ok=True)
    tracker = (
        # It hides what was logged after the checkpoint, or by a run that was overwritten.
        TensorBoardTracker(TRACKED, folder, purge_step=steps + 1)
        if name == "tensorboard"
        else WandBTracker(
            os.getenv("WANDB_PROJECT", "ppl-models"),
            name=folder.resolve().name,
            dir=folder / TRACKED,
        )
    )

    def log(record: Record) -> None:
        nonlocal steps
        steps += record["split"] == "train"
        stage, split = record.pop("stage"), record.pop("split")
        prefix = f"{stage}/{'given' if record.pop('given', False) else split}"
        tracker.log({f"{prefix}/{key}": float(value) for key, value in record.items()}, steps)

    tracker.start()
    try:
        yield log
    finally:
        tracker.finish()
