"""Faster matrix products for weights that do not change, as in scoring and generation.

On AMD's CPUs, torch's float32 products run through a slow path of MKL. oneDNN is faster there, if
each weight is first copied into its layout. A copy in bfloat16 is faster again, if native.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_LEAST_NUMBERS = 2**18  # in a weight. A smaller one gains nothing
_MOST_BYTES = 2**31  # of copies. Further weights are multiplied as usual
_USUAL_ROWS = 32

_active: ContextVar["_Products | None"] = ContextVar("products", default=None)


@contextmanager
def with_fixed(weights: Iterable[Tensor], precision: torch.dtype = torch.float32) -> Iterator[None]:
    """In this block, `fast_products` may copy these weights, and multiply in this precision."""
    outer, is_lower = _active.get(), precision != torch.float32
    large = {
        each.data_ptr()
        for each in (weights if is_lower or _prefers_onednn() else ())
        if type(each) is nn.Parameter and each.dim() == 2 and each.numel() >= _LEAST_NUMBERS
        if each.dtype == torch.float32 and (is_lower or each.device.type == "cpu")
    }
    is_covered = outer is not None and not is_lower and large <= outer.large
    token = _active.set(outer if is_covered or not large else _Products(large, precision))
    try:
        yield
    finally:
        _active.reset(token)


def fast_products() -> AbstractContextManager[object]:
    """For around a large network alone, since it adds a little to the time of every operation."""
    return _active.get() or nullcontext()


@cache
def _prefers_onednn() -> bool:
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return is_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class _Copy:
    """Of a weight [outputs, inputs]."""

    def __init__(self, weight: Tensor, precision: torch.dtype) -> None:
        # GPT-2's logits lie near -100, where bfloat16 steps by 0.5. So what all outputs share is
        # computed apart, in float32.
        self.precision, self.mean = precision, None
        if precision != torch.float32:
            self.mean = weight.mean(0, keepdim=True)
            weight = weight - self.mean
        self.weight = weight.to(precision).contiguous()
        onednn = torch.ops.mkldnn
        has_onednn = weight.is_cpu and torch.backends.mkldnn.is_available()
        if has_onednn and (precision == torch.float32 or onednn._is_mkldnn_bf16_supported()):
            self.weight = onednn._reorder_linear_weight(self.weight, _USUAL_ROWS)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        given = x.to(self.precision).contiguous()
        if self.weight.is_mkldnn:
            y = torch.ops.mkldnn._linear_pointwise(given, self.weight, None, "none", [], "")
        else:
            y = linear(given, self.weight)
        if self.mean is not None:
            y = y + linear(x, self.mean)
        return y if bias is None else y.add_(bias)


class _Products(TorchFunctionMode):
    def __init__(self, large: set[int], precision: torch.dtype) -> None:
        super().__init__()
        self.large, self.precision, self.room = large, precision, _MOST_BYTES
        self.copies: dict[tuple[Any, ...], _Copy] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is linear or func is torch.addmm) and not (kwargs or torch.is_grad_enabled()):
            # Conv1D of transformers has the second form, with its weight transposed.
            parts: Any = (*args, None) if func is linear else (args[1], args[2].T, args[0])
            x, weight, bias = parts[:3]
            is_plain = x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
            if is_plain and x.numel() and (copy := self._copy(weight)) is not None:
                return copy(x, bias)
        return func(*args, **kwargs or {})

    def _copy(self, weight: Tensor) -> _Copy | None:
        if weight.dim() != 2 or weight.data_ptr() not in self.large:
            return None
        key = (weight.data_ptr(), weight.shape, weight.stride(), weight._version)
        if (
            key not in self.copies
            and (size := weight.numel() * self.precision.itemsize) < self.room
        ):
            self.copies[key], self.room = _Copy(weight, self.precision), self.room - size
        return self.copies.get(key)
