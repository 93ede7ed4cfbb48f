"""Switch dropout, gradients or an enclosing Pyro program off for a while."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyro
from pyro.poutine.runtime import _DIM_ALLOCATOR
from torch import nn

from ppl_models.models.parameters import follow
from ppl_models.seeding import seeded


def own_parameters(*callables: object) -> AbstractContextManager[object]:
    """Else a PyroModule takes, and keeps, whatever Pyro's store holds under its weights' names."""
    modules = nn.ModuleList(each for each in callables if isinstance(each, nn.Module))
    taken = tuple(
        name.removesuffix("_unconstrained")
        for part in modules.modules()
        if isinstance(part, pyro.nn.PyroModule)
        for name, _ in part.named_parameters()
    )
    if not taken:
        return nullcontext()
    store = pyro.get_param_store()
    others = {
        part: {
            name: each
            for name, each in held.items()
            if not name.replace("$$$", ".").endswith(taken)
        }
        for part, held in store.get_state().items()
    }
    return store.scope(others)


@contextmanager
def in_mode(*callables: object, training: bool) -> Iterator[None]:
    """Put those that are modules in training or evaluation mode, and each part back afterwards."""
    modules = [each for each in callables if isinstance(each, nn.Module)]
    before = [(part, part.training) for module in modules for part in module.modules()]
    for module in modules:
        module.train(training)
    try:
        with nullcontext() if training else own_parameters(*modules):
            yield
    finally:
        for part, was_training in before:
            part.training = was_training


@contextmanager
def evaluating(model: Any, guide: Any, seed: int | None) -> Iterator[None]:
    """The pair in evaluation mode and on one device, drawing from `seed`."""
    follow(model, guide)
    with in_mode(model, guide, training=False), seeded(seed, model.device):
        yield


@contextmanager
def outside_pyro() -> Iterator[None]:
    """Sites in this block are no part of a program that calls it, nor inside its plates."""
    plates, _DIM_ALLOCATOR._stack = _DIM_ALLOCATOR._stack, []  # `block` leaves their dims taken
    try:
        with pyro.poutine.block():
            yield
    finally:
        _DIM_ALLOCATOR._stack = plates


def frozen(*callables: object) -> AbstractContextManager[None]:
    """In this block no weight of those that are modules takes a gradient."""
    modules = nn.ModuleList(each for each in callables if isinstance(each, nn.Module))
    return frozen_weights(modules.parameters())


@contextmanager
def frozen_weights(weights: Iterable[nn.Parameter]) -> Iterator[None]:
    training = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
    try:
        yield
    finally:
        for weight in training:
            weight.requires_grad_(True)
