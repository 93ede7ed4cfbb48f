"""The weight beta on a KL: as a function of the step, or as whatever holds the KL at a target."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.protocol import attribute_of

_SMOOTHING = 0.1  # the share of a new step in the running error
_INTEGRAL_GAIN = 0.02
_PROPORTIONAL_GAIN = 1.5
_LOG_BETA_RANGE = (math.log(0.02), math.log(20))
_FIRST_BETA = 0.3


@dataclass(frozen=True)
class LinearSchedule:
    """A beta that rises from 0 and then stays. Call it with a step's number to get the value.

    Args:
        steps: The steps over which it rises.
        peak: The value that it rises to.

    Examples:
        >>> ppl.LinearSchedule(steps=100)(50)
        0.5
    """

    steps: float
    peak: float = 1.0

    def __post_init__(self) -> None:
        if not (self.steps >= 0 and 0 <= self.peak < math.inf):
            raise InputError(f"The steps and the peak are 0 or more, unlike those of {self}.")

    def __call__(self, step: float) -> float:
        return self.peak * step / self.steps if step < self.steps else self.peak


@dataclass(frozen=True)
class CyclicalSchedule:
    """A beta that rises from 0 again and again. Call it with a step's number to get the value.

    Args:
        period: The steps in one cycle.
        rise: The share of a cycle in which it rises. It then holds until the cycle ends.
        peak: The value that it rises to.

    Examples:
        >>> ppl.CyclicalSchedule(period=100, rise=0.5)(125)
        0.5
    """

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


@dataclass
class Warmup:
    """The beta of a stage of `fit`, which follows the stage's `progress` and not its step.

    It is 0 for the share `delay` of each cycle, and then rises over the share `rise`.
    """

    peak: float
    rise: float
    delay: float
    cycles: int
    progress: float = 0.0

    def __call__(self, step: float) -> float:
        in_cycle = self.progress * self.cycles % 1 if self.cycles > 1 else self.progress
        return LinearSchedule(self.rise, self.peak)(max(in_cycle - self.delay, 0.0))


def kl_targets(model: object, sites: Iterable[str], total: float) -> dict[str, float]:
    """Share a target out between the sites: equally, unless the model has `kl_shares`."""
    declared: dict[str, float] = attribute_of(model, "kl_shares", {})
    shares = {site: declared.get(site, 0.5) for site in sites}
    return {site: total * share / sum(shares.values()) for site, share in shares.items()}


class KLController:
    """Holds each site's KL at its target, by proportional-integral control of log beta.

    With a target for each site, none can take another's share.
    """

    def __init__(self, targets: Mapping[str, float]) -> None:
        self.targets = dict(targets)
        self.error = dict.fromkeys(targets, 0.0)  # relative, and smoothed
        self.integral = dict.fromkeys(targets, math.log(_FIRST_BETA))

    def betas(self) -> dict[str, float]:
        return {
            site: math.exp(self.integral[site] + _PROPORTIONAL_GAIN * self.error[site])
            for site in self.targets
        }

    def observe(self, kl: Mapping[str, float]) -> None:
        low, high = _LOG_BETA_RANGE
        for site, target in self.targets.items():
            self.error[site] += _SMOOTHING * (min(kl[site] / target - 1, 3) - self.error[site])
            moved = self.integral[site] + _INTEGRAL_GAIN * self.error[site]
            self.integral[site] = min(max(moved, low), high)

    def cost(self, kl: float) -> float:
        """By the ELBO alone, the best weights would be those that had missed the target."""
        target = sum(self.targets.values())
        return target + abs(kl - target)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            site: torch.tensor(
                [self.error[site], self.integral[site]], dtype=torch.float64, device="cpu"
            )
            for site in self.targets
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for site in self.targets:
            self.error[site], self.integral[site] = state[site].tolist()
