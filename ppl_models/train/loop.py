"""The one training loop: budgets, validation, the best weights and when to save."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Event
from typing import Any

from torch import Tensor, nn

from ppl_models import processes
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.options import Training
from ppl_models.train.signals import stop_requests
from ppl_models.train.stage import Stage
from ppl_models.train.weights import prefixed, set_weights, under, weights_of

Record = dict[str, Any]
Callback = Callable[[Record], object]

_SAVE_SECONDS = 300


@dataclass
class Position:
    """Where training stands. With the weights and the stage's state, it is enough to resume."""

    stage: int = 0
    steps: int = 0  # of this stage
    seconds: float = 0.0  # of all stages
    stage_began: float = 0.0
    best_step: int | None = None
    best_score: float | None = None


class Loop:
    """Runs the stages in turn. `networks` holds every weight that any of them trains.

    Each step draws from a seed of its own, so a resumed run needs no random state.
    """

    def __init__(self, stages: Sequence[Stage], networks: nn.Module, options: Training) -> None:
        self.stages, self.networks, self.options = stages, networks, options
        self.position = Position()
        self.history: list[Record] = []
        self._best: dict[str, Tensor] | None = None

    def run(self, callbacks: Sequence[Callback], save: Callable[[], None]) -> bool:
        """Train, and leave the best validated weights in place. False if a signal stopped it."""
        with stop_requests() as stop:
            try:
                self._train(stop, callbacks, save)
                save()
            except FloatingPointError:
                if self._best is not None:  # otherwise the last checkpoint is the better one
                    save()
                raise
            finally:
                if self._best is not None:
                    set_weights(self.networks, self._best)
        return self.finished

    @property
    def finished(self) -> bool:
        return self._in_last_stage and self.progress >= 1

    @property
    def stage(self) -> Stage:
        return self.stages[self.position.stage]

    @property
    def progress(self) -> float:
        """How far the current stage has come, from 0 to 1."""
        at, options = self.position, self.options
        if not self._in_last_stage:
            done, total = float(at.steps), float(self.stage.steps or 0)
            if options.minutes is not None:  # the last stage keeps at least half of the time
                share = 30 * options.minutes / (len(self.stages) - 1)
                done = max(done, total * (at.seconds - at.stage_began) / share)
        elif options.minutes is not None:
            done, total = at.seconds - at.stage_began, 60 * options.minutes - at.stage_began
            if self.history and not at.steps:  # however late it begins, it takes a step
                return 0.0
        elif options.steps is not None:
            done, total = at.steps, options.steps
        else:
            done, total = at.steps, math.ceil((options.epochs or 1) * self.stage.steps_per_epoch)
        return 1.0 if done >= total else done / total

    def best_weights(self) -> dict[str, Tensor]:
        """The best validated so far, or the current ones if there has been no validation."""
        return weights_of(self.networks) if self._best is None else self._best

    def state_dict(self) -> dict[str, Tensor]:
        """What resuming needs beside `best_weights`, `position` and `history`."""
        is_best = self.position.best_step in (None, self.position.steps)
        latest = {} if is_best else weights_of(self.networks)
        return prefixed("stage", self.stage.state_dict()) | prefixed("latest", latest)

    def resume(self, position: Position, history: list[Record], state: dict[str, Tensor]) -> None:
        """Go on from a checkpoint whose best weights are in `networks` already."""
        self.position, self.history = position, history
        if position.best_step is not None:
            self._keep_as_best()
        if latest := under("latest", state):
            set_weights(self.networks, latest)
        self.stage.load_state_dict(under("stage", state))

    @property
    def _in_last_stage(self) -> bool:
        return self.stage is self.stages[-1]

    @property
    def _valid_every(self) -> int:
        chosen = self.options.valid_every if self._in_last_stage else None
        return chosen or min(max(self.stage.steps_per_epoch, 20), 100)

    def _train(self, stop: Event, callbacks: Sequence[Callback], save: Callable[[], None]) -> None:
        at = self.position
        began, saved = time.monotonic() - at.seconds, at.seconds
        batches, stopping = None, False
        while not (stopping or self.finished):
            if self.progress >= 1:
                trained = at.steps > 0
                at.stage, at.steps, at.stage_began = at.stage + 1, 0, at.seconds
                if trained:
                    save()
                batches = None
                continue
            if batches is None:
                self._begin()
                batches = self.stage.batches(at.steps)
            self._report(self._step(batches), callbacks)
            if at.steps % self._valid_every == 0:
                self._report(self._validate(), callbacks)
            # One clock and one answer to a signal, so that all processes take the same turns.
            clocks, stops = zip(
                *processes.gathered((time.monotonic() - began, stop.is_set())), strict=True
            )
            at.seconds, stopping = clocks[0], any(stops)
            every = self.options.save_every if self._in_last_stage else None
            due = at.steps % every == 0 if every else at.seconds - saved >= _SAVE_SECONDS
            if due and self.progress < 1:
                save()
                saved = at.seconds
        if self.finished and self.history and not at.steps:  # it may put the last parts in place
            self._begin()
        if self.finished and at.steps and self.history[-1]["split"] == "train":
            self._report(self._validate(), callbacks)

    def _begin(self) -> None:
        with self._seeded("begin"):
            self.stage.begin(self.position.steps)
        processes.copy_from_first(weights_of(self.networks).values())

    def _step(self, batches: Any) -> Record:
        at, began = self.position, time.monotonic()
        self.stage.schedule(at.steps, self.progress)
        try:
            with self._seeded(at.steps):
                metrics = self.stage.step(next(batches))
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error} at step {at.steps + 1}, and reached no weight. Lower the learning rates."
            ) from error
        at.steps += 1
        return {"split": "train", **metrics, "seconds": time.monotonic() - began}

    def _seeded(self, key: int | str) -> AbstractContextManager[None]:
        device = next(self.networks.parameters()).device
        return seeded(derive_seed(self.options.seed, self.position.stage, key), device)

    def _validate(self) -> Record | None:
        if (metrics := self.stage.validate()) is None:
            return None
        at, score = self.position, metrics.get("score", metrics["loss"])
        best = self._in_last_stage and score < (
            math.inf if at.best_score is None else at.best_score
        )
        if best:
            at.best_step, at.best_score = at.steps, score
            self._keep_as_best()
        return {"split": "valid", **metrics, "best": best}

    def _keep_as_best(self) -> None:
        self._best = None  # free the old copy first
        self._best = {
            name: each.to("cpu", copy=True) for name, each in weights_of(self.networks).items()
        }

    def _report(self, metrics: Record | None, callbacks: Sequence[Callback]) -> None:
        if metrics is not None:
            self.history.append({"stage": self.stage.name, "step": self.position.steps, **metrics})
            for callback in callbacks:
                callback(dict(self.history[-1]))
