"""Keep the caller's context out of our results: its other threads, inference mode and autocast."""

import copy
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

# The whole process shares Pyro's handlers and store, and torch's random stream and default dtype.
_lock = threading.RLock()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Wait until no other thread is in such a block. A thread may nest them."""
    # A GPU's backward pass would have a thread of its own. If it ran a checkpointed layer of ours
    # again, it would wait for ever for the thread that is waiting for it.
    with _lock, torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def plain_torch() -> Iterator[None]:
    """Leave any inference mode and autocast. Gradients stay on or off, as they were."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            takes_gradients = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(takes_gradients))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Both of those. It also serves as a decorator: `@isolated()`."""
    with plain_torch(), one_at_a_time():
        yield


def ordinary_batch(batch: T) -> T:
    """The batch, or a copy if it has tensors from inference mode, which autograd refuses."""
    tensors = tensors_in(batch)
    if not any(each.is_inference() for each in tensors):
        return batch
    with plain_torch():
        return copy.deepcopy(batch, {id(each): _ordinary(each) for each in tensors})


def make_ordinary(module: nn.Module) -> None:
    """Replace its tensors from inference mode by equal ones. Tied weights stay tied."""
    copies: dict[Tensor, Tensor] = {}
    for part in module.modules():
        held = [
            *part.named_parameters(recurse=False, remove_duplicate=False),
            *part.named_buffers(recurse=False, remove_duplicate=False),
            *vars(part).items(),
        ]
        for name, tensor in held:
            if isinstance(tensor, Tensor) and tensor.is_inference():
                if tensor not in copies:
                    copies[tensor] = _ordinary(tensor)
                nn.Module.__setattr__(part, name, copies[tensor])  # a PyroModule's would rename it


def _ordinary(tensor: Tensor) -> Tensor:
    if not tensor.is_inference():
        return tensor
    with plain_torch():
        new = tensor.detach().clone()
        return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new


def tensors_in(batch: object) -> list[Tensor]:
    return list(_tensors_in(batch, set()))


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    """Through containers and attributes."""
    if id(value) in seen or callable(value) or isinstance(value, ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part, seen)
    elif hasattr(value, "__dict__"):
        yield from _tensors_in(vars(value), seen)
    elif is_dataclass(value):  # one with slots
        for each in fields(value):
            yield from _tensors_in(getattr(value, each.name), seen)
