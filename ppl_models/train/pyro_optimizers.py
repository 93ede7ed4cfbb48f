"""What `fit` needs for any `PyroOptim`: named weights, a schedule's steps, and a saved state."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ppl_models.errors import InputError
from ppl_models.isolation import one_at_a_time

_NESTED = "nested"  # the JSON of all that is not a tensor
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter}


def register(weights: Mapping[str, nn.Parameter], own_names: Mapping[nn.Parameter, str]) -> None:
    """Show these to `SVI.step`, as `pyro.module` does, or else under their `own_names`."""
    for name, weight in weights.items():
        if not weight.is_contiguous():  # Pyro would store and train a copy
            weight.data = weight.data.contiguous()
        usual = pyro.params.param_with_module_name(*name.split(".", 1))
        pyro.param(own_names.get(weight, usual), weight)


@contextmanager
def own_store(weights: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """An empty parameter store for these weights. The user's is neither read nor changed."""
    try:
        with one_at_a_time(), pyro.get_param_store().scope():
            yield
    finally:
        for weight in weights.values():
            vars(weight).pop("unconstrained", None)  # Pyro's weak reference cannot be pickled


def advance_schedule(optimizer: PyroOptim, score: float | None = None) -> None:
    """A scheduler steps after each step. `ReduceLROnPlateau` steps at each validation's score."""
    if isinstance(optimizer, PyroLRScheduler):
        wants_score = any(isinstance(e, ReduceLROnPlateau) for e in optimizer.optim_objs.values())
        if wants_score and score is not None:
            optimizer.step(score)
        elif not wants_score and score is None:
            optimizer.step()


def packed(state: Mapping[str | None, Any]) -> dict[str, Tensor]:
    """The result of `get_state` as named tensors, which is all that safetensors stores."""
    tensors: dict[str, Tensor] = {}

    def described(value: object) -> object:
        if isinstance(value, Tensor):
            tensors[name := f"{_NESTED}.{len(tensors)}"] = value.detach().clone()
            return {"tensor": name}
        if isinstance(value, Mapping):  # JSON's own would make each key a string
            kind = "Counter" if isinstance(value, Counter) else "dict"
            return {kind: [[key, described(each)] for key, each in value.items()]}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": [*map(described, value)]}
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputError(
            f"The optimizer's state holds a {type(value).__name__}, which a run cannot."
        )

    # A weight of another model, which this optimiser has trained before, has no name.
    named = {name: value for name, value in state.items() if name is not None}
    flat = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    if nested := {name: value for name, value in named.items() if name not in flat}:
        text = json.dumps(described(nested)).encode()
        tensors[_NESTED] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return flat | tensors


def unpacked(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The inverse of `packed`."""

    def built(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, parts),) = value.items()
        if kind == "tensor":
            return tensors[parts]
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({key: built(each) for key, each in parts})
        return tuple(map(built, parts)) if kind == "tuple" else [*map(built, parts)]

    flat = {name: each for name, each in tensors.items() if not name.startswith(_NESTED)}
    nested = built(json.loads(tensors[_NESTED].numpy().tobytes())) if _NESTED in tensors else {}
    return flat | nested
