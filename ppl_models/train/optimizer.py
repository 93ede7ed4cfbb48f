"""One fused AdamW with one global clip.

`pyro.optim` would keep an optimizer for each tensor and clip each one alone, at 15 times the cost.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyro
import torch
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.train.weights import prefixed, under

_MAX_GRADIENT_NORM = 1.0
_WARMUP = 0.05  # the share of a stage in which the learning rates rise


class ParamGroup(NamedTuple):
    """How a parameter trains.

    Args:
        learning_rate: The peak.
        weight_decay: AdamW's.

    Example:
        >>> slow = dict.fromkeys(guide.parameters(), ppl.ParamGroup(1e-4, weight_decay=0.0))
    """

    learning_rate: float
    weight_decay: float = 0.01


def learning_rate_factor(progress: float) -> float:
    """The share of its peak that a learning rate has, this far through a stage."""
    return min(1.0, 0.1 + progress / _WARMUP, (1 - progress) / (1 - _WARMUP))


class FusedAdamW:
    """Trains those parameters of `networks` that take a gradient and have a group."""

    def __init__(
        self,
        networks: nn.Module,
        param_groups: Mapping[nn.Parameter, ParamGroup],
        betas: tuple[float, float] = (0.9, 0.98),
    ) -> None:
        groups: dict[ParamGroup, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in networks.named_parameters():
            if parameter.requires_grad and parameter in param_groups:
                groups[param_groups[parameter]][name] = parameter
        if not groups:
            raise InputError("There is nothing to train: no parameter takes a gradient.")
        self.named = {name: each for named in groups.values() for name, each in named.items()}
        self.adamw = torch.optim.AdamW(
            [
                {"params": list(named.values()), "lr": peak, "peak": peak, "weight_decay": decay}
                for (peak, decay), named in groups.items()
            ],
            betas=betas,
            fused=True,
        )
        self.adamw.zero_grad()

    def scale_learning_rates(self, factor: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = factor * group["peak"]

    def step(self) -> None:
        try:
            self._clip()
            self.adamw.step()
        finally:
            self.adamw.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, tensor in self.named.items():
            state |= prefixed(name, self.adamw.state.get(tensor, {}))
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        by_index = {index: under(name, state) for index, name in enumerate(self.named)}
        stepped = {index: moments for index, moments in by_index.items() if moments}
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": stepped})

    def _clip(self) -> None:
        gradients = {name: each.grad for name, each in self.named.items() if each.grad is not None}
        norm = nn.utils.get_total_norm(gradients.values())
        if not norm.isfinite():
            broken = (name for name, each in gradients.items() if not each.norm().isfinite())
            raise FloatingPointError(f"The gradient of {next(broken, 'all weights')} is not finite")
        nn.utils.clip_grads_with_norm_(self.named.values(), _MAX_GRADIENT_NORM, norm)


def refuse_strays(from_store: Iterable[Tensor], owned: Iterable[Tensor]) -> None:
    """A bare `pyro.param` lives in Pyro's store alone, where nothing would train or save it."""
    for stray in set(from_store) - set(owned):
        raise InputError(
            f'The parameter "{pyro.get_param_store().param_name(stray)}" is in neither the model '
            "nor the guide, so it cannot be saved, nor trained by `fit`. Use nn.Parameter."
        )
