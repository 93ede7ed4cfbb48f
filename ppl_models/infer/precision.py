"""What a large network may do to save work: use 16 bits, sample its gradient, and remember."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn


class LargeNetwork(nn.Module):
    """A part of a model or a guide that computes in a lower precision while `computing_in` says so.

    Autocast around a whole step would put the latents' densities in 16 bits too.
    """

    precision = torch.float32
    stored_in: torch.dtype | None = None  # that of its frozen weights, while `frozen_in` holds
    is_pretrained = False

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        precision = self.stored_in or self.precision
        return nullcontext() if precision == torch.float32 else _autocast(device, precision)

    def frozen_in(self, precision: torch.dtype) -> AbstractContextManager[None]:
        """In this block, weights that it never trains may be stored in this precision."""
        return nullcontext()

    def checkpointed(self) -> AbstractContextManager[None]:
        """In this block its layers may keep only their inputs for the gradient."""
        return nullcontext()

    def layer_lists(self) -> list[nn.ModuleList]:
        """The layers that FSDP may shard."""
        return []


def large_networks_in(module: nn.Module) -> list[LargeNetwork]:
    return [part for part in module.modules() if isinstance(part, LargeNetwork)]


@contextmanager
def _autocast(device: torch.device, precision: torch.dtype) -> Iterator[None]:
    """torch keeps each weight's cast until the outermost autocast ends, which may be the caller's.

    That saves work while the weights stay as they are. After a gradient they will not.
    """
    will_change = torch.is_grad_enabled()
    if will_change:
        torch.clear_autocast_cache()
    try:
        with torch.autocast(device.type, precision):
            yield
    finally:
        if will_change:
            torch.clear_autocast_cache()


@contextmanager
def computing_in(precision: torch.dtype, module: nn.Module) -> Iterator[None]:
    """In this block, the module's large networks use this precision."""
    before = {part: part.precision for part in large_networks_in(module)}
    for part in before:
        part.precision = precision
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        for part, earlier in before.items():
            part.precision = earlier


_may_sample: ContextVar[bool] = ContextVar("may sample gradients", default=False)


@contextmanager
def sampling_gradients(allowed: bool = True) -> Iterator[None]:
    """In this block a part may give an unbiased estimate of its gradient, if that saves work."""
    token = _may_sample.set(allowed)
    try:
        yield
    finally:
        _may_sample.reset(token)


def may_sample_gradients() -> bool:
    return _may_sample.get() and torch.is_grad_enabled()


_memory: ContextVar[dict[nn.Module, dict[str, Any]] | None] = ContextVar("memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """In this block the model's weights do not change, so a part may keep what it has computed."""
    outer = _memory.get()
    token = _memory.set({} if outer is None else outer)
    try:
        yield
    finally:
        _memory.reset(token)


def memory_of(part: nn.Module) -> dict[str, Any] | None:
    """Where it may keep things until the outermost `remembering` ends. Outside one it is None."""
    memory = _memory.get()
    return None if memory is None else memory.setdefault(part, {})
