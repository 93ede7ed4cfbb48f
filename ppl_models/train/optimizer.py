"""The default optimiser: one fused AdamW with one global clip, as a `PyroOptim`.

Pyro's own keep an optimiser for each tensor and clip each one alone, at 15 times the cost.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pyro.optim import PyroOptim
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


def trained_weights(
    networks: nn.Module, param_groups: Mapping[nn.Parameter, ParamGroup]
) -> dict[str, nn.Parameter]:
    """By name, those that take a gradient and have a learning rate."""
    found = {
        name: weight
        for name, weight in networks.named_parameters()
        if weight.requires_grad and weight in param_groups and param_groups[weight].learning_rate
    }
    if not found:
        raise InputError("There is nothing to train: no parameter takes a gradient.")
    return found


class FusedAdamW(PyroOptim):
    """Trains the `trained_weights` of `networks`.

    In float16 small gradients would round to 0, so the loss is to be multiplied by `loss_scale`.
    A step whose gradient then overflows is left out, and lowers that scale. torch's `GradScaler`
    cannot take sharded and whole weights together, and the clip has the norm at hand anyway.
    """

    def __init__(
        self,
        networks: nn.Module,
        param_groups: Mapping[nn.Parameter, ParamGroup],
        precision: torch.dtype = torch.float32,
        betas: tuple[float, float] = (0.9, 0.98),
        clips: bool = True,
    ) -> None:
        super().__init__(torch.optim.AdamW, {"betas": betas})
        groups: dict[tuple[ParamGroup, bool], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in trained_weights(networks, param_groups).items():
            groups[param_groups[parameter], is_sharded(parameter)][name] = parameter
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
        self.most_norm = _MAX_GRADIENT_NORM if clips else math.inf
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

    def __call__(self, params: Any = (), *args: Any, **kwargs: Any) -> None:
        """Take one step, for all of its weights at once."""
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

    def get_state(self) -> dict[str, Tensor]:
        scaling = torch.tensor([self.loss_scale, self._good_steps], device="cpu")
        state = {"loss_scale": scaling} if self.is_scaled else {}
        for name, tensor in self.named.items():
            state |= prefixed(name, self.adamw.state.get(tensor, {}))
        return state

    def set_state(self, state: Mapping[str, Tensor]) -> None:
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
        norm = finite_gradient_norm(self.named) / self.loss_scale
        factor = min(1.0, self.most_norm / (norm + 1e-6)) / self.loss_scale
        if factor != 1:
            for weight in self.named.values():
                if weight.grad is not None:
                    weight.grad.mul_(factor)


def finite_gradient_norm(weights: Mapping[str, nn.Parameter]) -> float:
    """Over all of these, by name. It raises FloatingPointError if that is not finite."""
    gradients: dict[str, Any] = {k: w.grad for k, w in weights.items() if w.grad is not None}
    shards = [each.to_local() for each in gradients.values() if is_sharded(each)]
    others = {name: each for name, each in gradients.items() if not is_sharded(each)}
    square = nn.utils.get_total_norm(others.values()).item() ** 2
    if shards:
        square += summed([nn.utils.get_total_norm(shards).item() ** 2])[0]
    if not math.isfinite(square):
        broken = (name for name, each in others.items() if not each.norm().isfinite())
        raise FloatingPointError(f"The gradient of {next(broken, 'the decoder')} is not finite")
    return square**0.5
