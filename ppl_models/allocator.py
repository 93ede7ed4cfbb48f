"""An allocator setting that makes training on a CPU faster. Importing this changes nothing."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# glibc moves its two thresholds up to these by itself, but stops doing so once any is set.
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
_USERS_OWN = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")  # the last may name another allocator
_is_keeping = False


def keep_freed_memory() -> bool:
    """Stop glibc from returning large blocks, whose pages every step would fault in again.

    It is False if nothing changed: a setting of the user's own stays as it is.
    """
    global _is_keeping
    is_chosen = any(name.startswith(_USERS_OWN) for name in os.environ)
    if _is_keeping or is_chosen or platform.libc_ver()[0] != "glibc":
        return False
    libc, _is_keeping = ctypes.CDLL(None), True
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    return True


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """`keep_freed_memory` for this block alone. What it kept is then returned to the system."""
    global _is_keeping
    has_changed = keep_freed_memory()
    try:
        yield
    finally:
        if has_changed:
            libc, _is_keeping = ctypes.CDLL(None), False
            for setting, value in _USUAL.items():
                libc.mallopt(setting, value)
            libc.malloc_trim(0)
