"""The one training loop: budgets, stages, and when to validate and to save."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor, nn

from ppl_models import processes
from ppl_models.errors import InputError
from ppl_models.infer.mode import device_of
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.best import BestWeights, Standing, score_of
from ppl_models.train.completed import FINISHED, Work
from ppl_models.train.config import TrainConfig
from ppl_models.train.stage import Stage
from ppl_models.train.weights import prefixed, under, weights_of, whole

Record = dict[str, Any]
Callback = Callable[[Record], object]

_SAVE_SECONDS = 300
_VALIDATIONS, _CLOSEST_VALIDATIONS = 4, 10  # at least this many, if they are this many steps apart
_NEARLY_DONE = 0.75  # a resumed run goes back to an earlier stage that has come less far


class CannotValidate(InputError):
    """The weights that training was given have no finite score, so no step can be to blame."""


@dataclass
class Position:
    """Where training stands. With the weights and the stage's state, it is enough to resume."""

    stage: NonNegativeInt = 0
    steps: NonNegativeInt = 0  # of this stage
    seconds: float = 0.0  # of all stages
    stage_began: float = 0.0
    others: dict[str, tuple[int, float]] = field(default_factory=dict)  # their steps and seconds


class Loop:
    """Runs the stages in turn. `networks` holds every weight that any of them trains.

    Each step draws from a seed of its own, so a resumed run needs no random state.

    Args:
        given_may_win: Whether the weights from before the earlier stages are kept if they validate
            best. It is False if only those stages make the model what was asked for.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        networks: nn.Module,
        config: TrainConfig,
        given_may_win: bool = True,
    ) -> None:
        self.stages, self.networks, self.config = stages, networks, config
        self.given_may_win = given_may_win
        self.position, self.best = Position(), BestWeights(networks)
        self.history: list[Record] = []
        self._callbacks: Sequence[Callback] = ()
        self._failure: BaseException | None = None  # it is raised once the run has been saved
        self._has_saved = False

    def run(self, callbacks: Sequence[Callback], save: Callable[[], None]) -> bool:
        """Train, and leave the best validated weights in place. False if a signal stopped it."""

        def saving() -> None:
            save()
            self._has_saved = True

        self._callbacks = callbacks
        with stop_requests() as stop:
            try:
                self._train(stop, saving)
                self.best.is_final = self.finished
                if self.has_stepped or not any(processes.gathered(self._failure is not None)):
                    saving()
            except FloatingPointError:
                self.best.is_final = True
                has_learned = self._has_saved or self.best.standing.trained is not None
                if self.best.are_chosen and has_learned:
                    saving()
                raise
            finally:
                self.best.put_in_place()
        if any(processes.gathered(self._failure is not None)):  # so that all leave together
            failure = self._failure or InputError("A callback failed in another process.")
            vars(failure)["left_processes_in_step"] = True
            raise failure
        return self.finished

    @property
    def finished(self) -> bool:
        return self._in_last_stage and self.progress >= 1

    @property
    def has_stepped(self) -> bool:
        return any(record["split"] == "train" for record in self.history)

    @property
    def stage(self) -> Stage:
        return self.stages[self.position.stage]

    @property
    def work(self) -> dict[str, Work]:
        """What each stage has done in this run."""
        at = self.position
        done = {**at.others, self.stage.name: (at.steps, at.seconds - at.stage_began)}
        return {name: Work(*each) for name, each in done.items()}

    @property
    def progress(self) -> float:
        """How far the current stage has come, from 0 to 1."""
        at, config = self.position, self.config
        if not self._in_last_stage:
            return self._earlier_progress(self.stage, at.steps, at.seconds - at.stage_began)
        if config.minutes is not None:
            done, total = at.seconds - at.stage_began, 60 * config.minutes - at.stage_began
            if not at.steps:  # however late it begins, it takes a step
                return 0.0
        elif config.steps is not None:
            done, total = at.steps, config.steps
        else:
            done, total = at.steps, math.ceil((config.epochs or 1) * self.stage.steps_per_epoch)
        return 1.0 if done >= total else done / total

    def state_dict(self) -> dict[str, Tensor]:
        """What resuming needs beside the chosen weights, the position, standing and history."""
        return prefixed("stage", self.stage.state_dict()) | self.best.state_dict()

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """A checkpoint's chosen weights and its `state_dict`. Every process must call this."""
        return whole(self.best.chosen()), whole(self.state_dict())

    def resume(
        self,
        position: Position,
        standing: Standing,
        history: list[Record],
        state: dict[str, Tensor],
    ) -> None:
        """Go on from a checkpoint whose chosen weights are in `networks` already."""
        self.position, self.history, self._has_saved = position, history, True
        self.best.resume(standing, state)
        self.stage.load_state_dict(under("stage", state))
        # A larger budget makes the earlier stages longer too.
        for number, stage in enumerate(self.stages[: position.stage]):
            # A run of format 1 has no record of them, and counts as having finished them.
            done = position.others.setdefault(stage.name, FINISHED[:2])
            if self._earlier_progress(stage, *done) < _NEARLY_DONE:
                self._enter(number)
                for later in self.stages[number + 1 : -1]:  # they build on this one
                    position.others.pop(later.name, None)
                break

    @property
    def _in_last_stage(self) -> bool:
        return self.stage is self.stages[-1]

    def _earlier_progress(self, stage: Stage, steps: int, seconds: float) -> float:
        if steps >= (stage.steps or 0):
            return 1.0
        share = self.config.minutes_for_each(len(self.stages) - 1)
        return min(1.0, max(steps / (stage.steps or 1), seconds / 60 / (share or math.inf)))

    def _enter(self, number: int) -> None:
        at = self.position
        at.others[self.stage.name] = (at.steps, at.seconds - at.stage_began)
        at.stage = number
        at.steps, spent = at.others.pop(self.stage.name, (0, 0.0))
        at.stage_began = at.seconds - spent

    def _train(self, stop: Event, save: Callable[[], None]) -> None:
        at = self.position
        began, saved = time.monotonic() - at.seconds, at.seconds
        batches, stopping = None, False
        self._validate_the_given()
        while not (stopping or self.finished):
            if self.progress >= 1:
                self._enter(at.stage + 1)
                if batches is not None:
                    save()
                batches = None
                continue
            if batches is None:
                self._begin()
                batches = self.stage.batches(at.steps)
                if any(processes.gathered(self._failure is not None)):
                    return
            if self._step(batches) and self._validation_is_due():
                self._validate()
            # One clock and one answer to a signal, so that all processes take the same turns.
            clock = (time.monotonic() - began) * processes.is_first()
            at.seconds, stops = processes.summed(
                [clock, stop.is_set() or self._failure is not None]
            )
            stopping = bool(stops)
            every = self.config.save_every if self._in_last_stage else None
            due = at.steps % every == 0 if every else at.seconds - saved >= _SAVE_SECONDS
            if due and self.progress < 1 and not stopping:
                save()
                saved = at.seconds
        if self.finished and self.history and batches is None and not self._is_validated:
            self._begin()  # it may put the last parts in place
        if self.finished and at.steps and not self._is_validated:
            self._validate()

    @property
    def _is_validated(self) -> bool:
        last = self.history[-1]
        return (last["stage"], last["split"]) == (self.stage.name, "valid")

    def _begin(self) -> None:
        with self._seeded("begin"):
            self.stage.begin(self.position.steps)
        processes.copy_from_first(weights_of(self.networks).values())
        standing = self.best.standing
        if not self._in_last_stage or self.position.steps or standing.start is not None:
            return
        if standing.given is not None:
            self._report({"split": "valid", **standing.given, "given": True})
        if standing.given is not None or not self.finished:
            self._validate()

    def _step(self, batches: Iterator[Any]) -> bool:
        """False if it failed before it changed a weight."""
        at, began = self.position, time.monotonic()
        self.stage.schedule(at.steps, self.progress)
        try:
            with self._seeded(at.steps):
                metrics = self.stage.step(next(batches))
        except FloatingPointError as error:
            advice = (
                "Lower the learning rates."
                if self.has_stepped
                else "Nothing has trained yet, so the cause is in the data or the model."
            )
            raise FloatingPointError(
                f"{error} at step {at.steps + 1}, and reached no weight. {advice}"
            ) from error
        except Exception as error:
            if processes.count() > 1:  # the others are waiting inside the step
                raise
            self._failure = error
            return False
        at.steps, self.best.standing.best_is_current = at.steps + 1, False
        self._report({"split": "train", **metrics, "seconds": time.monotonic() - began})
        return True

    def _seeded(self, key: int | str) -> AbstractContextManager[None]:
        device = device_of(self.networks)
        return seeded(derive_seed(self.config.seed, self.position.stage, key), device)

    def _validation_is_due(self) -> bool:
        steps, usual = self.position.steps, min(max(self.stage.steps_per_epoch, 20), 100)
        if not self._in_last_stage:
            return steps % usual == 0
        if self.config.valid_every:
            return steps % self.config.valid_every == 0
        recent = (r for r in self.history[-usual:] if r["stage"] == self.stage.name)
        since = steps - max((r["step"] for r in recent if r["split"] == "valid"), default=0)
        expected = steps / self.progress if self.progress else math.inf  # in the whole budget
        return since >= min(usual, max(_CLOSEST_VALIDATIONS, round(expected / _VALIDATIONS, 6)))

    def _validate_the_given(self) -> None:
        """As the last stage will, before the earlier ones change the weights."""
        has_earlier = any(stage.steps for stage in self.stages[:-1])
        if self.history or not has_earlier or (self.config.steps == 0 and not self.given_may_win):
            return
        processes.copy_from_first(weights_of(self.networks).values())
        if (metrics := self._validation_of(self.stages[-1])) is not None:
            is_best = self.given_may_win and self.best.offer(score_of(metrics), 0, is_given=True)
            self.best.standing.given = metrics | {"best": is_best}
            self.best.standing.given_may_win = self.given_may_win

    def _validate(self) -> None:
        if (metrics := self._validation_of(self.stage)) is None:
            return
        standing, score, steps = self.best.standing, score_of(metrics), self.position.steps
        is_best = self._in_last_stage and self.best.offer(score, steps, not self.has_stepped)
        if self._in_last_stage and steps:
            standing.trained = score if standing.trained is None else min(standing.trained, score)
        elif self._in_last_stage:
            standing.start = score
        self._report({"split": "valid", **metrics, "best": is_best})

    def _validation_of(self, stage: Stage) -> Record | None:
        metrics = stage.validate()
        if metrics is not None and score_of(metrics) == math.inf and not self.has_stepped:
            raise CannotValidate(
                f"Before any training, the validation's score is "
                f"{metrics.get('score', metrics['loss'])}, so it could not tell good weights "
                "from bad."
            )
        return metrics

    def _report(self, metrics: Record) -> None:
        self.history.append({"stage": self.stage.name, "step": self.position.steps, **metrics})
        for callback in self._callbacks:
            try:
                callback(dict(self.history[-1]))
            except BaseException as error:
                self._failure = self._failure or error


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second Ctrl-C acts as it would have without this.

    A second SIGTERM does not: a scheduler sends one to each process, and a launcher another.
    """
    requested = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.getsignal(number) for number in handled}

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, before[signal.SIGINT] or signal.SIG_DFL)

    for number in handled:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
