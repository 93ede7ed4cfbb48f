"""The one training loop: for each stage, for each batch, a step and then each callback."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from ppl_models import processes
from ppl_models.errors import InputError
from ppl_models.infer.mode import device_of
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.best import BestWeights
from ppl_models.train.budget import Budget
from ppl_models.train.config import TrainConfig
from ppl_models.train.stage import Stage
from ppl_models.train.state import Record, TrainingState, score_of, validations_in
from ppl_models.train.stopping import Stop
from ppl_models.train.weights import prefixed, under, weights_of, whole

Callback = Callable[[Record], object]


class CannotValidate(InputError):
    """The weights that training was given have no finite score, so no step can be to blame."""


class Loop:
    """Runs the stages in turn. `networks` holds every weight that any of them trains.

    Args:
        began: When the budget's clock started, by `time.monotonic`.
        given_may_win: Whether the weights from before the earlier stages are kept if they validate
            best. It is False if only those stages make the model what was asked for.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        networks: nn.Module,
        config: TrainConfig,
        began: float,
        given_may_win: bool = True,
    ) -> None:
        self.stages, self.networks, self.config = stages, networks, config
        self.given_may_win, self.device = given_may_win, device_of(networks)
        self.state, self.history = TrainingState(), list[Record]()
        self.budget, self.best = Budget(stages, config, began), BestWeights(networks)
        self.stop = Stop()
        self.callbacks: list[Callback] = []
        self.has_diverged = False

    def run(self, save: Callable[[], None]) -> None:
        """Train until the budget or a stop, and leave the best validated weights in place."""
        with self.stop.at_signals():
            try:
                self._validate_given_weights()
                while self._run_stage(save) and not self._is_in_last_stage:
                    self.best.restore_for_stage()
                    has_stepped = self.state.step > 0
                    self.state.go_to_next_stage()
                    if has_stepped:
                        self._save(save)
                if self.has_stepped or not self.stop.has_error():
                    save()
            except FloatingPointError:
                self.has_diverged = True
                if self.keeps_best and (self.budget.saved_at or self.trained_scores):
                    save()
                raise
            finally:
                if self.keeps_best:
                    self.best.restore_for_training()

    def _run_stage(self, save: Callable[[], None]) -> bool:
        """From the step that it has reached. False if it was stopped before its end."""
        stage, state = self.stage, self.state
        if self._stage_is_over and not (self._is_in_last_stage and self.has_stepped):
            return True
        with self._seeded("begin"):
            stage.begin(state.step)
        processes.copy_from_first(weights_of(self.networks).values())
        with stage.running():
            if state.step == 0 and self._last_validated is None:
                if self._is_in_last_stage and state.given is not None:
                    self._report({"split": "valid", **state.given, "given": True})
                self._validate()
            groups = stage.loader.from_step(state.step, stage.steps_per_epoch, self.config.seed)
            while not self._stage_is_over:
                if self.stop.is_requested():
                    return False
                self._step(next(groups))
                if self._validation_is_due:
                    self._validate()
                if self.budget.save_is_due(state) and not self._stage_is_over:
                    self._save(save)
            self._validate()
        self.budget.end_stage(state)
        return self._is_in_last_stage or not self.stop.is_requested()

    def _step(self, documents: Any) -> None:
        state, began = self.state, time.monotonic()
        progress = self.budget.progress(state)
        try:
            with self._seeded(state.step):
                figures = self.stage.step(documents, state.step, progress)
        except FloatingPointError as error:
            advice = "Lower the learning rates."
            if not self.has_stepped:
                advice = "Nothing has trained yet, so the cause is in the data or the model."
            raise FloatingPointError(
                f"{error} at step {state.step + 1}, and reached no weight. {advice}"
            ) from error
        except Exception as error:
            if processes.count() > 1:  # the others are waiting inside the step
                raise
            self.stop.error = error
            return
        state.step, state.seconds = state.step + 1, self.budget.seconds()
        timing = {"seconds": time.monotonic() - began, "progress": self.budget.progress(state)}
        self._report({"split": "train", **figures, **timing})

    def _validate_given_weights(self) -> None:
        """As the last stage will, before the earlier stages change the weights."""
        last, has_earlier = self.stages[-1], any(stage.steps for stage in self.stages[:-1])
        will_matter = self.given_may_win or self.config.steps != 0
        if self.history or not (has_earlier and will_matter and last.loader.valid):
            return
        processes.copy_from_first(weights_of(self.networks).values())
        with last.running():
            figures = self._validation_of(last)
        self.state.given = figures | {"best": self.given_may_win}
        if self.given_may_win:
            self.state.best = score_of(figures)
            self.best.keep_for_training()

    def _validate(self) -> None:
        """Unless these weights have been validated, or no step will ever change them."""
        state, is_idle = self.state, self.state.step == 0 and self.state.given is None
        if self._last_validated == state.step or not self.stage.loader.valid:
            return
        if is_idle and self._stage_is_over:
            return
        figures = self._validation_of(self.stage)
        score = score_of(figures)
        lowest = state.best if self._is_in_last_stage else state.stage_best
        is_gain = score < (math.inf if lowest is None else lowest)
        if is_gain and self._is_in_last_stage:
            state.best = score
            self.best.keep_for_training()
        elif is_gain:
            state.stage_best = score
            self.best.keep_for_stage(self.stage)
        if is_gain:
            state.validations_without_gain = 0
        elif state.step > 0 and self._gain_is_expected:
            state.validations_without_gain += 1
        self._report({"split": "valid", **figures, "best": is_gain and self._is_in_last_stage})

    def _validation_of(self, stage: Stage) -> Record:
        counts = self.state.validation_batches  # always the same ones, so that scores compare
        if stage.name not in counts:
            counts[stage.name] = self.budget.affordable_batches(stage)
        with self.budget.timing("validation"):
            figures = stage.validate(stage.loader.valid[: counts[stage.name]])
        if score_of(figures) == math.inf and not self.has_stepped:
            raise CannotValidate(
                f"Before any training, the validation's score is "
                f"{figures.get('score', figures['loss'])}, so it could not tell good weights "
                "from bad."
            )
        return figures

    def _report(self, figures: Record) -> None:
        self.history.append({"stage": self.stage.name, "step": self.state.step, **figures})
        for callback in self.callbacks:
            try:
                callback(dict(self.history[-1]))
            except BaseException as error:
                self.stop.error = self.stop.error or error

    def _save(self, save: Callable[[], None]) -> None:
        with self.budget.timing("save"):
            save()
        self.budget.saved_at = self.budget.seconds()

    def _seeded(self, key: int | str) -> AbstractContextManager[None]:
        return seeded(derive_seed(self.config.seed, self.state.stage, key), self.device)

    # Checkpoints

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The weights that load, and all that resuming needs too. Every process must call this."""
        weights, others = self.best.tensors(self.keeps_best)
        return weights, others | whole(prefixed("stage", self.stage.state_dict()))

    def resume(
        self, state: TrainingState, history: list[Record], tensors: dict[str, Tensor]
    ) -> None:
        """Go on from a checkpoint. Its weights that load are in `networks` already."""
        self.state, self.history = state, history
        self.budget.go_on_from(state)
        self.best.resume(tensors, has_best=state.best is not None)
        self.stage.load_state_dict(under("stage", tensors))

    # Where it stands

    @property
    def stage(self) -> Stage:
        return self.stages[self.state.stage]

    @property
    def finished(self) -> bool:
        return self._is_in_last_stage and self._stage_is_over

    @property
    def has_stepped(self) -> bool:
        return any(record["split"] == "train" for record in self.history)

    @property
    def trained_scores(self) -> list[float]:
        """Those of the last stage's validations after its first step."""
        validations = validations_in(self.history, self.stages[-1].name)
        return [score_of(record) for record in validations if record["step"] > 0]

    @property
    def keeps_best(self) -> bool:
        """A training that is stopped before it has validated a step keeps its steps instead."""
        is_settled = self.finished or self.has_diverged or bool(self.trained_scores)
        return self.state.best is not None and is_settled

    @property
    def _is_in_last_stage(self) -> bool:
        return self.state.stage == len(self.stages) - 1

    @property
    def _stage_is_over(self) -> bool:
        return self.budget.progress(self.state) >= 1 or self.budget.has_stalled(self.state)

    @property
    def _validation_is_due(self) -> bool:
        if not self.stage.loader.valid:
            return False
        return self.budget.validation_is_due(self.state, self._last_validated)

    @property
    def _gain_is_expected(self) -> bool:
        """A warm-up may first get worse. A model that had trained need not wait for that to end."""
        may_cut_short = self.given_may_win and not self._is_in_last_stage
        return self.stage.warmth > 0 if may_cut_short else self.stage.warmth == 1

    @property
    def _last_validated(self) -> int | None:
        """The step of the current stage's latest validation."""
        for record in reversed(self.history):
            if record["stage"] != self.stage.name:
                break
            if record["split"] == "valid" and "given" not in record:
                return record["step"]
        return None
