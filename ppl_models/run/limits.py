"""Keep a run's description from building much more than its file of weights holds.

Only a constructor knows which of its arguments are sizes, and ours run their networks to check
them, which the meta device cannot do. So the tensors are counted as the constructor asks for them.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_models.errors import counted

# While a network is built, a tied weight exists twice, and a starting value takes a working copy.
_COPIES = 3
_SPARE_NUMBERS, _SPARE_TENSORS = 2**24, 64  # for buffers that are not stored, such as a mask


class TooLarge(Exception):
    """A description asks for more than the stored weights can fill."""


class SizeLimit(TorchFunctionMode):
    """In this block, and in this thread alone, tensors may not far outgrow those of these shapes.

    What passes costs about as much as loading the run would, and is then compared shape by shape.
    """

    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        super().__init__()
        self.stored = [math.prod(shape) for shape in shapes]
        number = torch.get_default_dtype().itemsize  # the file may have fewer bits
        self.most_tensors = _COPIES * (len(self.stored) + _SPARE_TENSORS)
        self.most_bytes = _COPIES * (sum(self.stored) + _SPARE_NUMBERS) * number
        self.most_at_once = max(self.stored, default=0) + _SPARE_NUMBERS
        self._bytes = self._tensors = 0  # of those that are alive

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        arguments = list(_flat([*args, *kwargs.values()]))
        given = [each for each in arguments if isinstance(each, Tensor)]
        if not all(map(_has_memory, given)) or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        # No broadcast, product or repetition has more numbers than this.
        sizes = [each for each in arguments if type(each) is int and each > 0]
        bound = math.prod([*sizes, *(each.numel() for each in given)])
        if not given or bound > self.most_at_once:
            self._require_one_fits(_rehearsed(func, args, kwargs, bool(given)), given)
        result = func(*args, **kwargs)
        if _has_memory(result):
            storage = result.untyped_storage()
            if all(each.untyped_storage() is not storage for each in given):  # or it is a view
                self._count(storage.nbytes(), 1)
                weakref.finalize(storage, self._count, -storage.nbytes(), -1)
                self._require_all_fit()
        return result

    def _count(self, size: int, tensors: int) -> None:
        self._bytes += size
        self._tensors += tensors

    def _require_one_fits(self, new: object, given: Sequence[Tensor]) -> None:
        if not isinstance(new, Tensor) or new.layout != torch.strided:
            return
        most = max([self.most_at_once, *(each.numel() for each in given)])
        # In float32's units, since a mask of booleans is long and yet small.
        if new.untyped_storage().nbytes() // max(new.itemsize, torch.float32.itemsize) > most:
            raise TooLarge(
                f"It asks for a tensor of shape {list(new.shape)}, and the largest stored weight "
                f"has {counted(max(self.stored, default=0), 'number')}."
            )

    def _require_all_fit(self) -> None:
        if self._tensors > self.most_tensors or self._bytes > self.most_bytes:
            raise TooLarge(
                f"It asks for far more than the {counted(len(self.stored), 'stored weight')}, "
                f"which have {counted(sum(self.stored), 'number')}."
            )


def _rehearsed(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], has_tensors: bool
) -> object:
    """The call's result on the meta device, which takes no memory. None if it cannot run there."""
    options = {name: _on_meta(each) for name, each in kwargs.items()}
    if "device" in options or not has_tensors:
        options["device"] = "meta"
    try:
        return func(*map(_on_meta, args), **options)
    except Exception:  # it needs the values, or it makes no tensor
        return None


def _on_meta(value: object) -> object:
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
        return tuple(map(_on_meta, value))
    return value.detach().to("meta") if isinstance(value, Tensor) else value


def _flat(values: Iterable[object]) -> Iterator[object]:
    for each in values:
        if isinstance(each, list | tuple):
            yield from each
        else:
            yield each


def _has_memory(value: object) -> bool:
    """Whether it is a plain, dense tensor that is not on the meta device."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_meta
    )
