"""A training's folder: its live log, its checkpoints, and the run that it may be replacing."""

from pathlib import Path
from typing import Self

from ppl_models import processes
from ppl_models.data.seen import trained_on
from ppl_models.run.run import Run
from ppl_models.run.storage import Checkpoint, write_run
from ppl_models.train.logs import MetricsFile
from ppl_models.train.loop import Loop
from ppl_models.train.review import validation_passed
from ppl_models.train.snapshots import METRICS, NEW_METRICS, is_run
from ppl_models.train.state import Record


class Checkpoints:
    """As a callback, it logs each record. `save` writes a checkpoint. The first process writes.

    Attributes:
        is_overwriting: An earlier run is in the folder. It stays until this one has validated well.
    """

    def __init__(self, folder: Path | None, run: Run, loop: Loop, is_resumed: bool) -> None:
        self.folder, self.run, self.loop = folder, run, loop
        has_folder, holds_a_run = folder is not None, folder is not None and is_run(folder)
        self.has_folder, holds_a_run = processes.gathered((has_folder, holds_a_run))[0]
        self.is_overwriting = holds_a_run and not is_resumed
        self.log: MetricsFile | None = None

    def __enter__(self) -> Self:
        if self.folder is not None and processes.is_first():
            name = NEW_METRICS if self.is_overwriting else METRICS
            self.log = MetricsFile(self.folder / name, self.loop.history)
        return self

    def __exit__(self, *_: object) -> None:
        if self.log is not None and self.log.path.name == NEW_METRICS:
            self.log.path.unlink(missing_ok=True)

    def __call__(self, record: Record) -> None:
        if self.log is not None:
            self.log(record)

    def save(self) -> None:
        """Every process must call this."""
        seen = trained_on(self.run.model)
        seen.update(*processes.gathered(seen))
        if self.has_folder and (not self.is_overwriting or validation_passed(self.loop)):
            checkpoint = Checkpoint(self.loop.state, *self.loop.tensors())
            processes.by_first(lambda: self._write(checkpoint))
            self.is_overwriting = False

    def _write(self, checkpoint: Checkpoint) -> None:
        assert self.folder is not None and self.log is not None
        run = self.run
        write_run(self.folder, run.model, run.guide, run.settings, run.history, checkpoint)
        self.log.path = self.log.path.replace(self.folder / METRICS)

    def explained(self, message: str) -> str:
        """The message of a training that has ended badly, with what became of the earlier run."""
        if not self.is_overwriting:
            return message
        kept = f"The run that was in {self.folder} has been kept, and this one has not been saved."
        return f"{message} {kept}"
