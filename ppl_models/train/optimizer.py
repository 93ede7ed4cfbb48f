"""One fused AdamW with one global clip.

`pyro.optim` would keep an optimizer for each tensor and clip each one alone, at 15 times the cost.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.processes import is_sharded, summed
from ppl_models.train.weights import placed_like, prefixed, under

_MAX_GRADIENT_NORM = 1.0
_WARMUP = 0.05  # the share of a stage in which the learning rates rise
_FIRST_SCALE, _STEPS_TO_GROW = 1024.0, 200


class ParamGroup(NamedTuple):
    """How a parameter trains.

    Args:
        learning_rate: The peak. With 0 the parameter is frozen.
        weight_decay: AdamW's.

    Examples:
        >>> slow = dict.fromkeys(guide.parameters(), ppl.ParamGroup(1e-4, weight_decay=0.0))
    """

    learning_rate: float
    weight_decay: float = 0.01


def learning_rate_factor(progress: float) -> float:
    """The share of its peak that a learning rate has, this far through a stage."""
    return min(1.0, 0.1 + progress / _WARMUP, (1 - progress) / (1 - _WARMUP))


class FusedAdamW:
    """Trains those parameters of `networks` that take a gradient and have a learning rate.

    In float16 small gradients would round to 0, so the loss is to be multiplied by `loss_scale`.
    A step whose gradient then overflows is left out, and lowers that scale. torch's `GradScaler`
    cannot take sharded and whole weights together, and the clip has the norm at hand anyway.
    """

    def __init__(
        self,
        networks: nn.Module,
        param_groups: Mapping[nn.Parameter, ParamGroup],
        betas: tuple[float, float] = (0.9, 0.98),
        precision: torch.dtype = torch.float32,
    ) -> None:
        groups: dict[tuple[ParamGroup, bool], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in networks.named_parameters():
            if parameter.requires_grad and param_groups.get(parameter, (0,))[0]:
                groups[param_groups[parameter], is_sharded(parameter)][name] = parameter
        if not groups:
            raise InputError("There is nothing to train: no parameter takes a gradient.")
        for (group, _), named in groups.items():
            if not all(0 <= each < math.inf for each in group):  # AdamW checks only its defaults
                raise InputError(
                    f"{next(iter(named))} has {group}. Both must be finite, and 0 or more."
                )
        self.named = {name: each for named in groups.values() for name, each in named.items()}
        self.adamw = torch.optim.AdamW(
            [
                {"params": list(named.values()), "lr": peak, "peak": peak, "weight_decay": decay}
                for ((peak, decay), _), named in groups.items()
            ],
            betas=betas,
            fused=True,
        )
        self.adamw.zero_grad()
        self.is_scaled = precision == torch.float16
        self.loss_scale, self._good_steps = _FIRST_SCALE if self.is_scaled else 1.0, 0

    def scale_learning_rates(self, factor: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = factor * group["peak"]

    def set_peak(self, weight: nn.Parameter, peak: float) -> None:
        """For this weight, and all that share its `ParamGroup`."""
        for group in self.adamw.param_groups:
            if any(each is weight for each in group["params"]):
                group["lr"], group["peak"] = group["lr"] * peak / group["peak"], peak

    def step(self) -> None:
        try:
            self._clip()
            self.adamw.step()
            self._good_steps += 1
            if self.is_scaled and self._good_steps % _STEPS_TO_GROW == 0:
                self.loss_scale *= 2
        except FloatingPointError:
            if self.loss_scale <= 1:
                raise
            self.loss_scale, self._good_steps = max(self.loss_scale / 4, 1.0), 0
        finally:
            self.adamw.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        scaling = torch.tensor([self.loss_scale, self._good_steps], device="cpu")
        state = {"loss_scale": scaling} if self.is_scaled else {}
        for name, tensor in self.named.items():
            state |= prefixed(name, self.adamw.state.get(tensor, {}))
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self.is_scaled and "loss_scale" in state:
            self.loss_scale, self._good_steps = state["loss_scale"].tolist()
        by_index = {
            index: {key: placed_like(weight, each) for key, each in under(name, state).items()}
            for index, (name, weight) in enumerate(self.named.items())
        }
        for (name, weight), moments in zip(self.named.items(), by_index.values(), strict=True):
            shapes = {"step": (), "exp_avg": weight.shape, "exp_avg_sq": weight.shape}
            # The fused kernel checks no shape, and would write past the end of a smaller tensor.
            if moments and {key: each.shape for key, each in moments.items()} != shapes:
                raise InputError(f"The optimiser's saved state does not fit the weight {name}.")
        stepped = {index: moments for index, moments in by_index.items() if moments}
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": stepped})

    def _clip(self) -> None:
        named: dict[str, Any] = {k: w.grad for k, w in self.named.items() if w.grad is not None}
        shards = [each.to_local() for each in named.values() if is_sharded(each)]
        others = [each for each in named.values() if not is_sharded(each)]
        square = nn.utils.get_total_norm(others).item() ** 2
        if shards:
            square += summed([nn.utils.get_total_norm(shards).item() ** 2])[0]
        if not math.isfinite(square):
            broken = (k for k, e in named.items() if not (is_sharded(e) or e.norm().isfinite()))
            raise FloatingPointError(f"The gradient of {next(broken, 'the decoder')} is not finite")
        norm = square**0.5 / self.loss_scale
        factor = min(1.0, _MAX_GRADIENT_NORM / (norm + 1e-6)) / self.loss_scale
        if factor != 1 and named:
            torch._foreach_mul_([*others, *shards], factor)


def refuse_strays(from_store: Iterable[Tensor], owned: Iterable[Tensor]) -> None:
    """A bare `pyro.param` lives in Pyro's store alone, where nothing would train or save it."""
    for stray in set(from_store) - set(owned):
        raise InputError(
            f'The parameter "{pyro.get_param_store().param_name(stray)}" is in neither the model '
            "nor the guide, so it cannot be saved, nor trained by `fit`. Use nn.Parameter."
        )
