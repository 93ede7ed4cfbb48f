"""Find a NaN or an infinity in any kind of document or batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from decimal import Decimal
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ppl_models.data.document import Document
from ppl_models.errors import InputError


class NotFinite(InputError):
    """A document holds NaN or infinity."""


@contextmanager
def in_validation_data() -> Iterator[None]:
    """A row's number alone would not say which of a training's two sets it is in."""
    try:
        yield
    except NotFinite as error:
        raise NotFinite(f"In the validation data: {error}") from None


def first_not_finite(value: object, in_float32: bool = False) -> str | None:
    """The first such number and its place, as in "nan at ['x'][2]". None if there is none.

    It looks into tensors, arrays, containers and objects, but not into a `Document`, whose fields
    a batch carries whether or not the model reads them.

    Args:
        in_float32: Also count a number that is too large for float32.
    """
    largest = torch.finfo(torch.float32 if in_float32 else torch.float64).max
    for place, number in _beyond(largest, value, "", {}):
        return f"{number} at {place}" if place else str(number)
    return None


def _beyond(
    largest: float, value: Any, place: str, seen: dict[int, object]
) -> Iterator[tuple[str, object]]:
    if isinstance(value, str | bytes | int | Document | nn.Module | ModuleType | type):
        return
    if isinstance(value, float | complex | np.inexact | Decimal):
        if not abs(complex(value)) <= largest:
            yield place, value
        return
    if isinstance(value, Tensor):
        value = _as_array(value)
    elif isinstance(value, pd.DataFrame | pd.Series):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        if value.dtype.kind in "fc":
            for index in np.argwhere(~(np.abs(value) <= np.float64(largest)))[:1].tolist():
                yield f"{place}{index or ''}", value[tuple(index)]
    elif id(value) not in seen:  # an object may refer to itself
        seen[id(value)] = value
        for step, part in _parts(value):
            yield from _beyond(largest, part, place + step, seen)


def _as_array(tensor: Tensor) -> np.ndarray:
    """Its numbers, or none if they are all whole."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return np.empty(0)
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy(force=True)


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", part) for key, part in value.items())
    if isinstance(value, np.ndarray):
        return ((str(list(index)), part) for index, part in np.ndenumerate(value))
    if isinstance(value, list | tuple):
        return ((f"[{at}]", part) for at, part in enumerate(value))
    names = [each.name for each in fields(value)] if is_dataclass(value) else _attributes(value)
    return ((f".{name}", getattr(value, name, None)) for name in names)


def _attributes(value: object) -> list[str]:
    return [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
