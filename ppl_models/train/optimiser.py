"""One fused AdamW with one global clip, in the shape that Pyro's SVI takes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.train.weights import prefixed, under

_MAX_GRADIENT_NORM = 1.0
_RATE_WARMUP = 0.05  # the share of a stage in which the learning rates rise


class Pace(NamedTuple):
    rate: float  # the peak learning rate
    weight_decay: float = 0.01


def rate_factor(progress: float) -> float:
    """The share of its peak that a learning rate has, this far through a stage."""
    return min(1.0, 0.1 + progress / _RATE_WARMUP, (1 - progress) / (1 - _RATE_WARMUP))


class FusedAdamW(PyroOptim):
    """`groups` are pairs of parameters, by name, and their pace.

    `pyro.optim` would keep an optimiser for each tensor, and clip each one alone.
    """

    def __init__(
        self,
        groups: Iterable[tuple[Mapping[str, nn.Parameter], Pace]],
        betas: tuple[float, float] = (0.9, 0.98),
    ) -> None:
        super().__init__(torch.optim.AdamW, {})
        groups = [(named, pace) for named, pace in groups if named]
        self.named = {name: tensor for named, _ in groups for name, tensor in named.items()}
        if not groups:
            raise InputError("There is nothing to train: no parameter takes a gradient.")
        self.adamw = torch.optim.AdamW(
            [
                {"params": list(named.values()), "lr": rate, "peak": rate, "weight_decay": decay}
                for named, (rate, decay) in groups
            ],
            betas=betas,
            fused=True,
        )
        self.adamw.zero_grad()

    def scale_rates(self, factor: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = factor * group["peak"]

    def __call__(self, params: Iterable[Tensor]) -> None:
        """Update the modules' own parameters. `params`, from Pyro's store, are only checked."""
        try:
            refuse_strays((p for p in params if p.grad is not None), self.named.values())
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
    for stray in set(from_store) - set(owned):
        raise InputError(
            f'The parameter "{pyro.get_param_store().param_name(stray)}" is in neither the model '
            "nor the guide, so it cannot be saved, nor trained by `fit`. Use nn.Parameter."
        )
