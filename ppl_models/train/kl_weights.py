"""The weight beta on each level's KL: a schedule, or whatever holds a rate."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ppl_models.infer.schedules import CyclicalSchedule, LinearSchedule
from ppl_models.train.options import Training

_SMOOTHING = 0.1  # the share of a new step in the running error
_INTEGRAL_GAIN = 0.02
_PROPORTIONAL_GAIN = 1.5
_LOG_BETA_RANGE = (math.log(0.02), math.log(20))
_FIRST_BETA = 0.3
_TOLERANCE = 0.15
_RATE_SHARES = {"kl_global": 0.55, "kl_local": 0.45}


class KLWeights(Protocol):
    def betas(self, progress: float) -> dict[str, float]:
        """By site, for a step this far through the stage."""

    def observe(self, kl: Mapping[str, float]) -> None:
        """A training step's KL by site, in nats a document."""

    def cost(self, kl: float) -> float:
        """What a KL of this many nats a document counts for when the best weights are chosen."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...


def kl_weights_for(
    options: Training, sites: Mapping[str, str], warming: Collection[str]
) -> KLWeights | None:
    """For one stage, in which the sites in `warming` warm up. None if the objective has no beta.

    sites: the name of each one's KL.
    """
    if options.objective != "elbo":
        return None
    if options.rate is not None:
        unit = options.rate / sum(_RATE_SHARES[name] for name in sites.values())
        return RateControl({site: _RATE_SHARES[name] * unit for site, name in sites.items()})
    return Scheduled(options, sites, warming)


class Scheduled:
    """A warm-up for some sites, or cycles for all, over the stage's progress from 0 to 1."""

    def __init__(self, options: Training, sites: Collection[str], warming: Collection[str]) -> None:
        self.peak, rise = options.beta, options.kl_warmup
        cycles, _ = options.cycles_and_floor()
        self.schedules = {
            site: CyclicalSchedule(1 / cycles, rise, self.peak)
            if cycles > 1
            else LinearSchedule(rise * (site in warming), self.peak)
            for site in sites
        }

    def betas(self, progress: float) -> dict[str, float]:
        return {site: schedule(progress) for site, schedule in self.schedules.items()}

    def observe(self, kl: Mapping[str, float]) -> None:
        """The schedule is fixed."""

    def cost(self, kl: float) -> float:
        return self.peak * kl

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """There is no state."""


class RateControl:
    """Holds each site's KL at its target, by proportional-integral control of log beta.

    With a target for each level, neither can take the other's share.
    """

    def __init__(self, targets: Mapping[str, float]) -> None:
        self.targets = dict(targets)
        self.error = dict.fromkeys(targets, 0.0)  # relative, and smoothed
        self.integral = dict.fromkeys(targets, math.log(_FIRST_BETA))

    def betas(self, progress: float) -> dict[str, float]:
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
        """By the ELBO alone, the best weights would be those that had lost the rate."""
        rate = sum(self.targets.values())
        return rate + abs(kl - rate)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            site: torch.tensor([self.error[site], self.integral[site]], dtype=torch.float64)
            for site in self.targets
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for site in self.targets:
            self.error[site], self.integral[site] = state[site].tolist()


def check_rate(history: Sequence[Mapping[str, Any]], rate: float) -> None:
    """Warn if the weights that were kept do not have the rate on the validation data."""
    for record in [each for each in history if each.get("best")][-1:]:
        kl = sum(value for name, value in record.items() if name.startswith("kl_"))
        if abs(kl / rate - 1) > _TOLERANCE:
            warnings.warn(
                f"The KL on validation data is {kl:.1f} nats a document, not the rate of {rate:g}. "
                "It needs more steps, more documents, or a rate that suits texts of this length.",
                stacklevel=4,
            )
