"""How far a stage has come in its budget, and when it is time to validate and to save."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ppl_models import processes
from ppl_models.train.config import TrainConfig
from ppl_models.train.stage import Stage
from ppl_models.train.state import TrainingState

_SAVE_SECONDS = 300
_LAST_SAVE = 4  # times the size of a save between stages, which has no optimiser's state
_VALIDATIONS = 4  # of the last stage, at least, if they are not too close together
_CLOSEST, _USUAL, _FARTHEST = 10, 20, 100  # steps between validations
_VALIDATION_SHARE = 0.03  # of a budget of minutes, that one validation may take
_PATIENCE_SHARE, _LEAST_PATIENCE, _MOST_PATIENCE = 0.2, 3, 10  # of an earlier stage's validations


class Budget:
    """Steps and epochs count the last stage. Minutes count all that has passed since `began`."""

    def __init__(self, stages: Sequence[Stage], config: TrainConfig, began: float) -> None:
        self.stages, self.config, self.began = stages, config, began
        self.durations = {"validation": 0.0, "save": 0.0}  # the longest of each
        self.saved_at = 0.0

    def go_on_from(self, state: TrainingState) -> None:
        self.began, self.saved_at = self.began - state.seconds, state.seconds

    def seconds(self) -> float:
        """By the first process's clock, so that all processes take the same turns."""
        own = time.monotonic() - self.began if processes.is_first() else 0.0
        return processes.summed([own])[0]

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        before = self.seconds()
        yield
        self.durations[work] = max(self.durations[work], self.seconds() - before)

    def progress(self, state: TrainingState) -> float:
        """How far the current stage has come, from 0 to 1."""
        steps, seconds = self._steps_for(state), self._seconds_for(state)
        if state.step >= steps:
            return 1.0
        if state.step == 0:  # however late it begins, it takes a step
            return 0.0
        spent = state.seconds - state.stage_began
        return 1.0 if spent >= seconds else max(state.step / steps, spent / seconds)

    def end_stage(self, state: TrainingState) -> None:
        """The time that the last stage has left over is for its last validation and save."""
        if self._is_last(state) and self.config.minutes and self.progress(state) >= 1:
            state.seconds = max(self.seconds(), 60 * self.config.minutes)

    def has_stalled(self, state: TrainingState) -> bool:
        """Whether validation has gone without a gain for long enough to end the current stage."""
        waited = state.validations_without_gain
        if self.config.patience is not None:
            return waited >= self.config.patience
        if self._is_last(state) or waited < _LEAST_PATIENCE:
            return False
        validations = self._steps_for(state) / self._usual_interval(state)
        return waited >= min(_PATIENCE_SHARE * validations, _MOST_PATIENCE)

    def validation_is_due(self, state: TrainingState, last_validated: int | None) -> bool:
        usual = self._usual_interval(state)
        if not self._is_last(state):
            return state.step % usual == 0
        if self.config.valid_every:
            return state.step % self.config.valid_every == 0
        expected_steps = state.step / max(self.progress(state), 1e-9)
        interval = max(_CLOSEST, round(expected_steps / _VALIDATIONS, 6))
        return state.step - (last_validated or 0) >= min(usual, interval)

    def affordable_batches(self, stage: Stage) -> int:
        """How many of its batches one validation may take. Only a budget of minutes limits them."""
        batches = stage.loader.valid
        if self.config.minutes is None or len(batches) == 1:
            return len(batches)
        for _ in range(2):  # the first pass may set things up
            before = self.seconds()
            stage.validate(batches[:1])
            affordable = (
                _VALIDATION_SHARE * 60 * self.config.minutes / (self.seconds() - before + 1e-9)
            )
            if affordable >= len(batches):
                break
        return int(min(max(affordable, 1), len(batches)))

    def save_is_due(self, state: TrainingState) -> bool:
        if self.config.save_every and self._is_last(state):
            return state.step % self.config.save_every == 0
        return state.seconds - self.saved_at >= _SAVE_SECONDS

    def _is_last(self, state: TrainingState) -> bool:
        return state.stage == len(self.stages) - 1

    def _usual_interval(self, state: TrainingState) -> int:
        return min(max(self.stages[state.stage].steps_per_epoch, _USUAL), _FARTHEST)

    def _steps_for(self, state: TrainingState) -> float:
        config, stage = self.config, self.stages[state.stage]
        if not self._is_last(state):
            return stage.steps or 0
        if config.minutes is not None:
            return math.inf
        if config.steps is not None:
            return config.steps
        return math.ceil((config.epochs or 1) * stage.steps_per_epoch)

    def _seconds_for(self, state: TrainingState) -> float:
        if self.config.minutes is None:
            return math.inf
        left = 60 * self.config.minutes - state.stage_began
        if self._is_last(state):
            return left - self.durations["validation"] - _LAST_SAVE * self.durations["save"]
        # The earlier stages share half of the time, and the last keeps the other half.
        return left / (2 * (len(self.stages) - 1) - state.stage)
