"""Random streams that can be repeated, and that leave the caller's own stream as it was."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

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
