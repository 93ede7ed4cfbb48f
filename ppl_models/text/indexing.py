"""Select by a mask without waiting for the device, as `tensor[mask]` does to learn its shape."""

from torch import Tensor


def places(mask: Tensor, count: int | None) -> Tensor:
    """Where the flattened mask is True. `count` is how often, or None to wait and find out."""
    if count is None:
        return mask.flatten().nonzero()[:, 0]
    return mask.flatten().byte().argsort(descending=True, stable=True)[:count]


def take(values: Tensor, at: Tensor) -> Tensor:
    """[rows, positions, ...] -> [places, ...]"""
    return values.flatten(0, 1).index_select(0, at)


def put(values: Tensor, at: Tensor, like: Tensor) -> Tensor:
    """[places, ...] -> [rows, positions, ...], as `like` has them, with 0 elsewhere."""
    flat = values.new_zeros(like.numel(), *values.shape[1:])
    return flat.index_copy(0, at, values).unflatten(0, like.shape)


def spread(values: Tensor, mask: Tensor) -> Tensor:
    """One of `values` at each place of the mask."""
    return put(values, places(mask, len(values)), mask)
