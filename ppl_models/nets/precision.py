"""Mixed precision for the large networks alone.

Autocast around a whole step would put the latents' densities in bfloat16, a user's guide's too.
So training only announces a precision, and each large network opts in.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_announced: ContextVar[torch.dtype] = ContextVar("precision", default=torch.float32)


@contextmanager
def allow_precision(dtype: torch.dtype) -> Iterator[None]:
    token = _announced.set(dtype)
    try:
        yield
    finally:
        _announced.reset(token)


def autocast(device: torch.device) -> AbstractContextManager[object]:
    dtype = _announced.get()
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
