"""Switch dropout, or gradients, on or off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def in_mode(*callables: object, training: bool) -> Iterator[None]:
    """Put those that are modules in training or evaluation mode, and each part back afterwards."""
    modules = [each for each in callables if isinstance(each, nn.Module)]
    before = [(part, part.training) for module in modules for part in module.modules()]
    for module in modules:
        module.train(training)
    try:
        yield
    finally:
        for part, was_training in before:
            part.training = was_training


@contextmanager
def frozen(*callables: object) -> Iterator[None]:
    """In this block no weight of those that are modules takes a gradient."""
    modules = nn.ModuleList(each for each in callables if isinstance(each, nn.Module))
    training = [weight for weight in modules.parameters() if weight.requires_grad]
    modules.requires_grad_(False)
    try:
        yield
    finally:
        for weight in training:
            weight.requires_grad_(True)
