"""Switch dropout on or off for a while."""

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
