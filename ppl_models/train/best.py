"""Which weights a training leaves behind: the best validated, which may be those of its start."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from torch import Tensor, nn

from ppl_models.train.weights import prefixed, set_weights, under, weights_of, whole

# By how much of its own size a score may rise before the training counts as having gone wrong.
_OVER_THE_START, _OVER_THE_GIVEN = 0.05, 0.5


def _worst_unless_finite(score: float) -> float:
    """NaN would lose no comparison, and -inf would win them all."""
    return score if math.isfinite(score) else math.inf


Score = Annotated[float, Field(allow_inf_nan=True), AfterValidator(_worst_unless_finite)]


@dataclass
class Standing:
    """Validation scores, of which lower is better. Each is None until there is one."""

    given: dict[str, Any] | None = None  # the metrics of the weights before any earlier stage
    start: Score | None = None  # at step 0 of the last stage
    trained: Score | None = None  # the best after that
    best: Score | None = None
    best_step: int | None = None
    best_is_given: bool = False
    best_is_current: bool = False
    given_may_win: bool = True  # False if the earlier stages change what is being scored

    @property
    def went_wrong(self) -> bool:
        """Whether every trained weight so far is clearly worse than where training began."""
        if self.trained == math.inf:
            return True
        given = score_of(self.given) if self.given and self.given_may_win else None
        return self.trained is not None and any(
            score is not None and self.trained > score + share * max(abs(score), 1)
            for score, share in ((self.start, _OVER_THE_START), (given, _OVER_THE_GIVEN))
        )


def score_of(metrics: dict[str, Any]) -> float:
    return _worst_unless_finite(metrics.get("score", metrics["loss"]))


class BestWeights:
    """A copy of the best validated weights of `networks`, on the CPU."""

    def __init__(self, networks: nn.Module) -> None:
        self.networks, self.standing = networks, Standing()
        self.is_final = False  # training has ended or diverged, and so nothing better will come
        self._copy: dict[str, Tensor] | None = None

    def offer(self, score: float, step: int, is_given: bool) -> bool:
        """Keep the current weights if they are the best so far, and say whether they are."""
        at = self.standing
        if not score < (math.inf if at.best is None else at.best):
            return False
        at.best, at.best_step, at.best_is_given, at.best_is_current = score, step, is_given, True
        self._keep()
        return True

    @property
    def are_chosen(self) -> bool:
        """A training that stops before its first validation keeps its steps, not its start."""
        return self._copy is not None and (self.is_final or self.standing.trained is not None)

    def chosen(self) -> dict[str, Tensor]:
        """The weights that load from a checkpoint, and that training leaves in place."""
        return self._copy if self._copy and self.are_chosen else weights_of(self.networks)

    def put_in_place(self) -> None:
        if self.are_chosen:
            set_weights(self.networks, self.chosen())

    def state_dict(self) -> dict[str, Tensor]:
        """Whichever of the best and the latest weights are not the chosen ones."""
        if self._copy is None or self.standing.best_is_current:
            return {}
        if self.are_chosen:
            return prefixed("latest", weights_of(self.networks))
        return prefixed("best", self._copy)

    def resume(self, standing: Standing, state: dict[str, Tensor]) -> None:
        """The chosen weights are in the networks already."""
        self.standing, self._copy = standing, under("best", state) or None
        if self._copy is None and standing.best_step is not None:
            self._keep()
        if latest := under("latest", state):
            set_weights(self.networks, latest)

    def _keep(self) -> None:
        self._copy = None  # free the old copy first
        self._copy = {
            name: each.to("cpu", copy=True)
            for name, each in whole(weights_of(self.networks)).items()
        }
