"""Random streams that can be repeated, and that leave the caller's own stream as it was."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_models.isolation import isolated


def derive_seed(*parts: int | str) -> int:
    """A seed of its own for each (seed, step), (seed, document) and so on."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def sample_places(size: int, most: int, seed: int) -> np.ndarray:
    """Up to `most` of range(size), at random and in order. A file's first rows are often alike."""
    random = np.random.default_rng(seed % 2**63)
    return np.sort(random.choice(size, min(most, size), replace=False))


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block; with None, from torch's global stream.

    The block is `isolated`, since the same seed must give the same numbers in any context.
    """
    with isolated(), nullcontext() if seed is None else _forked(seed, device):
        yield


@contextmanager
def _forked(seed: int, device: torch.device) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        # Not torch.manual_seed, which would also reseed the devices that were not forked.
        torch.default_generator.manual_seed(seed % 2**63)
        for each in accelerators:
            state = torch.Generator(each).manual_seed(seed % 2**63).get_state()
            torch.get_device_module(each).set_rng_state(state, each)
        yield


class RowStreams(TorchFunctionMode):
    """In this block, normal noise of the shape [particles, documents, ...] comes from a stream for
    each document. So a batch gives each one the draws that its seed gives it alone.

    Attributes:
        served_every_draw: Afterwards, False if anything else was drawn, from torch's own stream.
    """

    def __init__(self, seeds: Sequence[int], particles: int, device: torch.device) -> None:
        super().__init__()
        self.streams = [torch.Generator(device).manual_seed(seed % 2**63) for seed in seeds]
        self.lead, self.device, self.served_every_draw = (particles, len(seeds)), device, False

    def __enter__(self) -> Self:
        self._before = self._state()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.served_every_draw = torch.equal(self._before, self._state())

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_noise = function is Tensor.normal_ or function is torch.randn_like
        if not is_noise or kwargs or len(args) > 1 or args[0].shape[:2] != self.lead:
            return function(*args, **(kwargs or {}))
        (like,) = args
        rows = like.new_empty(like.transpose(0, 1).shape)
        for row, stream in zip(rows, self.streams, strict=True):
            row.normal_(generator=stream)
        noise = like if function is Tensor.normal_ else torch.empty_like(like)
        return noise.copy_(rows.transpose(0, 1))

    def _state(self) -> Tensor:
        if self.device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self.device).get_rng_state(self.device)
