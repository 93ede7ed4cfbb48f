"""A module's weights as flat tensors, each tied weight once, as safetensors wants them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.processes import is_sharded


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """The live tensors, not copies."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def set_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy in place, so that ties hold. Nothing changes unless every name and shape matches."""
    live = weights_of(module)
    require_shapes({name: each.shape for name, each in weights.items()}, live)
    with torch.no_grad():
        for name, tensor in live.items():
            tensor.copy_(placed_like(tensor, weights[name]))


def require_shapes(shapes: Mapping[str, Sequence[int]], live: Mapping[str, Tensor]) -> None:
    for name in sorted(live.keys() | shapes.keys()):
        saved = list(shapes[name]) if name in shapes else "absent"
        built = list(live[name].shape) if name in live else "absent"
        if saved != built:
            raise InputError(
                f"The saved weights do not fit: {name} is {saved} in the run, and {built} here."
            )


def whole(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Sharded ones are gathered on the CPU, for which every process must call this."""
    return {
        k: each.full_tensor().cpu() if is_sharded(each) else each for k, each in tensors.items()
    }


def placed_like(live: Any, tensor: Tensor) -> Tensor:
    """This process's shard of a whole tensor, if `live` is sharded."""
    if not is_sharded(live) or is_sharded(tensor) or tensor.shape != live.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, live.device_mesh, live.placements, src_data_rank=None)


def untie(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a parameter of its own to each tied name that `weights` hold a tensor for.

    A checkpoint's output layer can differ from its embeddings, though its configuration ties them.
    """
    first_names = weights_of(module)
    for name, shared in list(module.named_parameters(remove_duplicate=False)):
        if name in weights and name not in first_names:
            owner, _, attribute = name.rpartition(".")
            own = nn.Parameter(shared.detach().clone(), shared.requires_grad)
            setattr(module.get_submodule(owner), attribute, own)


def copy_matching_parts(weights: Mapping[str, Tensor], target: nn.Module) -> list[str]:
    """Copy each top-level part whose weights all have a place in `target`. Returns their names."""
    live, copied = weights_of(target), []
    for part in sorted({name.partition(".")[0] for name in weights}):
        names = [name for name in weights if name.partition(".")[0] == part]
        if all(name in live and live[name].shape == weights[name].shape for name in names):
            for name in names:
                live[name].copy_(weights[name])
            copied.append(part)
    return copied


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {
        name[len(start) :]: tensor for name, tensor in tensors.items() if name.startswith(start)
    }


def joined(model: Any, guide: Any) -> nn.Module:
    """One module over both. Its weights' names, model.* and guide.*, are those in a run's file."""
    if guide is not None and not isinstance(guide, nn.Module):
        raise InputError(
            f"To be trained by fit or saved, a guide is an nn.Module built as Guide(model). "
            f"This is a {type(guide).__name__}."
        )
    if guide is not None and set(model.parameters()) & set(guide.parameters()):
        raise InputError(
            "The guide shares parameters with the model. Have it read what it needs from the "
            "model in __init__, and not keep the model as an attribute."
        )
    return nn.ModuleDict({"model": model} if guide is None else {"model": model, "guide": guide})


def refuse_strays(from_store: Iterable[Tensor], owned: Iterable[Tensor]) -> None:
    """A bare `pyro.param` lives in Pyro's store alone, where nothing would train or save it."""
    if strays := set(from_store) - set(owned):
        name = pyro.get_param_store().param_name(strays.pop())
        raise InputError(
            f'The parameter "{name}" is in neither the model nor the guide, so it cannot be saved, '
            "nor trained by `fit`. Use nn.Parameter."
        )
