"""Where a training stands. With the weights and the optimiser's state, that is a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

Record = dict[str, Any]  # of one step or one validation; docs/how-to/training.md lists the keys

Score = Annotated[float, Field(allow_inf_nan=False)]


@dataclass
class TrainingState:
    """Each step draws from a seed of its own, so there is no random state.

    Attributes:
        stage: The current stage's number.
        step: The steps that this stage has taken.
        seconds: Of all stages, and of what came before them.
        stage_began: `seconds` when this stage began.
        given: The last stage's validation of the weights from before the earlier stages.
        best: The lowest score of the last stage, which may be that of the given weights.
        stage_best: The lowest score of the current stage, if that is an earlier one.
        validations_without_gain: Those of this stage, since its lowest score.
        validation_batches: By stage, how many batches a budget of minutes lets it validate on.
    """

    stage: NonNegativeInt = 0
    step: NonNegativeInt = 0
    seconds: float = 0.0
    stage_began: float = 0.0
    given: Record | None = None
    best: Score | None = None
    stage_best: Score | None = None
    validations_without_gain: NonNegativeInt = 0
    validation_batches: dict[str, int] = field(default_factory=dict)

    def go_to_next_stage(self) -> None:
        self.stage, self.step, self.stage_began = self.stage + 1, 0, self.seconds
        self.stage_best, self.validations_without_gain = None, 0


def score_of(record: Record) -> float:
    """Lower is better. NaN would lose no comparison and -inf would win all, so both are inf."""
    score: float = record["score"] if "score" in record else record["loss"]
    return score if math.isfinite(score) else math.inf


def steps_in(history: Sequence[Record]) -> list[Record]:
    return [record for record in history if record["split"] == "train"]


def validations_in(history: Sequence[Record], stage: str) -> list[Record]:
    return [record for record in history if (record["stage"], record["split"]) == (stage, "valid")]
