"""Run a program in float64, whatever the precision of its weights, its data and its constants.

In float32 a Poisson's log-density at a count of ten million is wrong by several nats, and a
probability of 1 - 1e-8 is 1. Casting a copy of the model would miss the tensors that it closes
over, so each operation's arguments are cast instead. Nothing of the user's is changed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.infer.traces import Sites, latents_of

_WIDER: dict[object, Callable[..., object]] = {Tensor.float: Tensor.double}
_ASSIGNMENTS = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def has_decoder(sites: Sites) -> bool:
    return any(isinstance(site["fn"], PlannedLikelihood) for site in sites.values())


def widest_on(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def scoring_dtype(sites: Sites) -> torch.dtype:
    """The device's widest for a model with no decoder. A decoder would be too slow in it."""
    values = [site["value"] for site in sites.values()]
    if not has_decoder(sites):
        return widest_on(values[0].device)
    is_double = any(site["value"].dtype == torch.float64 for site in latents_of(sites).values())
    return torch.float64 if is_double else torch.float32


def computing_as(dtype: torch.dtype) -> AbstractContextManager[object]:
    """With float64, every float32 tensor counts as a float64 one in this block."""
    return _Widening() if dtype == torch.float64 else nullcontext()


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        function = _WIDER.get(function, function)
        name = getattr(function, "__name__", "")
        if name == "__get__":  # an attribute, such as the shape or the dtype
            return _widened(function(*args))
        options = {key: _widened(value) for key, value in (kwargs or {}).items()}
        if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
            # It writes into its first argument, and a copy of that would be lost.
            return function(args[0], *(_like(each, args[0]) for each in args[1:]), **options)
        return _widened(function(*map(_widened, args), **options))


def _widened(value: object) -> object:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_widened, value))
    return torch.float64 if value is torch.float32 else value


def _like(value: object, target: object) -> object:
    if isinstance(value, Tensor) and isinstance(target, Tensor):
        are_floats = value.is_floating_point() and target.is_floating_point()
        return value.to(target.dtype) if are_floats else value
    return value
