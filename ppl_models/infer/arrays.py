"""Read and replace the numbers in a document or a batch, however they are nested."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMBERS = (bool, int, float)


def arrays_in(holder: Any) -> list[Tensor | None]:
    """Each tensor, array, number and list of numbers, and None for any other part, such as text."""
    parts: list[Any] = []

    def note(part: Any) -> Any:
        parts.append(part)
        return part

    _mapped(note, holder)
    return [_as_tensor(part) for part in parts]


def with_arrays(holder: Any, new: Mapping[int, Tensor]) -> Any:
    """A copy, with new numbers at these places of `arrays_in`. Each part keeps its kind."""
    places = count()

    def replaced(part: Any) -> Any:
        at = next(places)
        return _like(part, new[at]) if at in new else part

    return _mapped(replaced, holder)


def _mapped(function: Callable[[Any], Any], holder: Any) -> Any:
    if holder is None:
        return None
    if is_dataclass(holder) and not isinstance(holder, type):
        names = (each.name for each in fields(holder) if each.init)
        return replace(holder, **{k: _mapped(function, getattr(holder, k)) for k in names})
    if isinstance(holder, MutableMapping):
        other = copy.copy(holder)
        other.update({key: _mapped(function, part) for key, part in holder.items()})
        return other
    if isinstance(holder, tuple | list) and not _is_list_of_numbers(holder):
        parts = [_mapped(function, part) for part in holder]
        return type(holder)(*parts) if hasattr(holder, "_fields") else type(holder)(parts)
    return function(holder)


def _is_list_of_numbers(part: Any) -> bool:
    return isinstance(part, list) and {*map(type, part)} in [{each} for each in _NUMBERS]


def _as_tensor(part: Any) -> Tensor | None:
    if isinstance(part, Tensor):
        return part.detach().cpu() if part.layout == torch.strided else None
    if isinstance(part, (np.ndarray, np.generic, list, *_NUMBERS)):
        array = np.array(part)
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else None
    return None


def _like(part: Any, values: Tensor) -> Any:
    """In the part's own dtype, or in a wider one if that cannot hold the values."""
    own = _as_tensor(part)
    assert own is not None
    choices = (values.to(dtype) for dtype in (own.dtype, torch.float32))
    values = next((each for each in choices if _are_equal(each, values)), values).view(own.shape)
    if isinstance(part, Tensor):
        return values.to(part.device)
    if isinstance(part, np.generic):
        return values.numpy()[()]
    return values.numpy() if isinstance(part, np.ndarray) else values.tolist()


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.to(other), other, rtol=0, atol=0, equal_nan=True)
