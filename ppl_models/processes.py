"""Several processes at one job, as `torchrun` and `accelerate launch` start them.

All must call the functions that exchange values in the same order. In a lone process those do
no more than the work itself.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ppl_models.errors import InputError

T = TypeVar("T")

_ROUND = 32  # items for each process between meetings: one that waits 30 minutes gives up

_alone: ContextVar[bool] = ContextVar("alone", default=False)
# Held weakly, so that its threads end when the groups are destroyed. At exit they would abort.
_cpu_groups: WeakValueDictionary[int, Any] = WeakValueDictionary()


def count() -> int:
    if _alone.get() or not dist.is_available():
        return 1
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.getenv("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def rank() -> int:
    if count() == 1:
        return 0
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])


def is_first() -> bool:
    """The first process is the one that writes."""
    return rank() == 0


def own_gpu() -> int:
    return int(os.getenv("LOCAL_RANK", 0))


@contextmanager
def alone() -> Iterator[None]:
    """In this block a process works as if there were no others."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def is_alone() -> bool:
    return _alone.get()


def gathered(own: T) -> list[T]:
    """Each process's value, by rank."""
    values = [own] * count()
    if len(values) > 1:
        dist.all_gather_object(values, own, _cpu_group())
    return values


def shared_map(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`function` of each item, in order. Each process computes its share, and gets them all."""
    results, size = [], _ROUND * count()
    for some in (range(len(items))[at : at + size] for at in range(0, len(items), size)):
        shares = _all_or_none(lambda own: [function(items[at]) for at in own], some[own_share()])
        results += [shares[at % len(shares)][at // len(shares)] for at in range(len(some))]
    return results


def require_alike(describe: Callable[[], Mapping[str, Any]]) -> None:
    """Each process takes its own share of the work, so each must be given all of it."""
    first, *others = gathered(describe() if count() > 1 else {})
    for other in others:
        if unlike := [name for name in first if first[name] != other.get(name)]:
            name = unlike[0]
            raise InputError(
                f"{name} is {first[name]} in one process, and {other.get(name)} in another. "
                "Give all of them the same settings and all of the data."
            )


def own_share() -> slice:
    return slice(rank(), None, count())


@contextmanager
def on_first(context: Callable[[], AbstractContextManager[T]]) -> Iterator[T | None]:
    """Only the first process is in this context. The others wait for it to enter and to leave."""
    with ExitStack() as stack:
        entered = []
        _all_or_none(lambda: entered.append(stack.enter_context(context())) if is_first() else None)
        yield next(iter(entered), None)
        _all_or_none(stack.close)


def by_first(work: Callable[[], object]) -> None:
    """The first process does the work, and the others wait for it."""
    _all_or_none(lambda: work() if is_first() else None)


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() == 1:
        return
    cpu_group = _cpu_group()
    for tensor in tensors:
        if not is_sharded(tensor):
            group = cpu_group if tensor.device.type == "cpu" else dist.group.WORLD
            dist.broadcast(sent := tensor.contiguous(), 0, group)
            tensor.copy_(sent)


def is_sharded(tensor: Tensor) -> bool:
    """Whether each process holds only a part of it, as under FSDP."""
    return hasattr(tensor, "full_tensor")


def summed(values: Sequence[float]) -> list[float]:
    """Each number's total over the processes."""
    if count() == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device="cpu")
    dist.all_reduce(totals, group=_cpu_group())
    return totals.tolist()


def require_exchange_on(device: torch.device) -> None:
    """Gradients go through the default group, which a user's script may have made."""
    if count() == 1:
        return
    _join()
    backends = dist.get_backend_config()
    if f"{device.type}:" not in backends:
        raise InputError(
            f'This script\'s process group has the backend "{backends}", which cannot exchange '
            f"gradients on {device.type}. Train on another device, or give init_process_group the "
            'backend "cpu:gloo,cuda:nccl".'
        )


def _all_or_none(work: Callable[..., T], *arguments: Any) -> list[T]:
    """Each process's result. If one meets an error with a message for the user, all raise it."""
    if count() == 1:
        return [work(*arguments)]
    outcome: Any
    try:
        outcome = work(*arguments)
    except (InputError, OSError, FloatingPointError) as error:
        outcome = error
    outcomes = gathered(outcome)
    for each in (outcome, *outcomes):
        if isinstance(each, Exception):
            raise each
    return outcomes


def _cpu_group() -> "dist.ProcessGroup":
    """One of our own, since a script's default group is often NCCL's, which takes no CPU tensor."""
    _join()
    group = _cpu_groups.get(key := id(dist.group.WORLD))
    if group is None or not _is_alive(group):
        group = _cpu_groups[key] = dist.new_group(backend="gloo")
    return group


def _is_alive(group: "dist.ProcessGroup") -> bool:
    """It ends with the default group, and a script may then start another."""
    try:
        return dist.get_process_group_ranks(group) is not None
    except (KeyError, ValueError):
        return False


def _join() -> None:
    if dist.is_initialized():
        return
    has_gpu = own_gpu() < torch.cuda.device_count()
    if has_gpu:
        torch.cuda.set_device(own_gpu())
    # NCCL starts with the first tensor on a GPU, so this also serves for training on the CPU.
    # Windows has none, and there gloo takes the GPU's tensors too.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpu and dist.is_nccl_available() else "gloo"
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
