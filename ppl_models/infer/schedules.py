"""Beta as a function of the step."""

import math
from dataclasses import dataclass

from ppl_models.errors import InputError


@dataclass(frozen=True)
class LinearSchedule:
    """Rises from 0 to `peak` over `steps`, and stays there."""

    steps: float
    peak: float = 1.0

    def __post_init__(self) -> None:
        if not (self.steps >= 0 and 0 <= self.peak < math.inf):
            raise InputError(f"The steps and the peak are 0 or more, unlike those of {self}.")

    def __call__(self, step: float) -> float:
        return self.peak * step / self.steps if step < self.steps else self.peak


@dataclass(frozen=True)
class CyclicalSchedule:
    """In every `period` steps it rises from 0 to `peak` over the share `rise`, then holds."""

    period: float
    rise: float = 0.5
    peak: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.period < math.inf and 0 <= self.rise <= 1 and 0 <= self.peak < math.inf):
            raise InputError(
                "The period is above 0, the rise from 0 to 1 and the peak 0 or more, unlike "
                f"those of {self}."
            )

    def __call__(self, step: float) -> float:
        return LinearSchedule(self.rise * self.period, self.peak)(step % self.period)
