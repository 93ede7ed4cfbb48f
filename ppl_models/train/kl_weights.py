"""The weight beta on each level's KL: a schedule, or the controller that holds a target."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from ppl_models.infer.schedules import LinearSchedule
from ppl_models.train.config import SVIConfig

_TOLERANCE = 0.15


class KLWeights(Protocol):
    def betas(self, progress: float) -> dict[str, float]:
        """By site, for a step this far through the stage."""

    def observe(self, kl: Mapping[str, float]) -> None:
        """A training step's KL by site, in nats a document."""

    def cost(self, kl: float) -> float:
        """What a KL of this many nats a document counts for when the best weights are chosen."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...


class Scheduled:
    """A warm-up for some sites, or cycles for all, over the stage's progress from 0 to 1."""

    def __init__(self, config: SVIConfig, sites: Collection[str], warming: Collection[str]) -> None:
        self.peak, self.cycles = config.beta, config.cycles()
        self.delay, self.rise = config.delay(), LinearSchedule(config.kl_warmup, config.beta)
        self.rises = {site: self.cycles > 1 or site in warming for site in sites}

    def betas(self, progress: float) -> dict[str, float]:
        in_cycle = progress * self.cycles % 1 if self.cycles > 1 else progress
        beta = self.rise(max(in_cycle - self.delay, 0.0))
        return {site: beta if rises else self.peak for site, rises in self.rises.items()}

    def observe(self, kl: Mapping[str, float]) -> None:
        """The schedule is fixed."""

    def cost(self, kl: float) -> float:
        return self.peak * kl

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """There is no state."""


def check_kl_target(history: Sequence[Mapping[str, Any]], target: float) -> None:
    """Warn if the weights that were kept miss the KL's target on the validation data."""
    for record in [each for each in history if each.get("best")][-1:]:
        kl = sum(value for name, value in record.items() if name.startswith("kl_"))
        if abs(kl / target - 1) > _TOLERANCE:
            warnings.warn(
                f"The KL on validation data is {kl:.1f} nats a document, not the rate of "
                f"{target:g}. "
                "It needs more steps, more documents, or a rate that suits texts of this length.",
                stacklevel=4,
            )
