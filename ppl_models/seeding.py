"""Random streams that can be repeated, and that leave the caller's own stream as it was."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*parts: int | str) -> int:
    """A seed of its own for each (seed, step), (seed, document) and so on."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block; with None, from torch's global stream."""
    if seed is None:
        yield
        return
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        # Not torch.manual_seed, which would also reseed the devices that were not forked.
        torch.default_generator.manual_seed(seed % 2**63)
        for each in accelerators:
            state = torch.Generator(each).manual_seed(seed % 2**63).get_state()
            torch.get_device_module(each).set_rng_state(state, each)
        yield
