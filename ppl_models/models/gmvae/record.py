"""Record a submodule's outputs, and find the weights that they depend on."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ppl_models.data.files import OutputFile
from ppl_models.data.matrices import writing_states
from ppl_models.data.vectors import Rows, Vectors
from ppl_models.errors import InputError
from ppl_models.infer.mode import in_mode
from ppl_models.isolation import isolated, make_ordinary, ordinary_batch
from ppl_models.models.gmvae.tap import USUAL_MASK, Argument, Place, Side, Tap, Tapped

Call = Callable[[Any], object]  # runs the network on one batch


class _Enough(Exception):
    """The rest of the network need not run."""


def record_states(
    network: nn.Module,
    at: str,
    batches: Iterable[Any],
    out: str | os.PathLike[str],
    *,
    side: Side = "output",
    mask: Argument = USUAL_MASK,
    condition: Argument = None,
    call: Call | None = None,
    overwrite: bool = False,
) -> Vectors:
    """Write each vector that the submodule `at` gives to an HDF5 file, in evaluation mode.

    Args:
        network: Any module.
        at: The submodule's name, as in `named_modules()`.
        batches: A mapping is passed to the network by name, a tuple or list by position, and
            anything else as it is.
        out: The file.
        side: With "input", the vectors are those of the submodule's first argument.
        mask, condition: The name of an argument of the network, or else of the submodule; or a
            function of the network's arguments. Vectors where the mask is 0 are left out.
        call: Runs the network on one batch, if not as above.
        overwrite: Whether to replace an existing file.

    Returns:
        The vectors, which stay on disk.

    Examples:
        >>> network = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
        >>> ppl.record_states(network, "0", vectors.split(32), "states.h5").dim
        4
    """
    file = OutputFile(out, overwrite)
    with writing_states(file) as append:
        each_output(network, Place(at, mask, condition, side), batches, call, append)
    return Vectors.read(file.path)


@torch.no_grad()
def each_output(
    network: nn.Module,
    place: Place,
    batches: Iterable[Any],
    call: Call | None,
    take: Callable[[Rows], object],
    once: bool = False,
) -> None:
    """`once` says that the submodule runs once for a batch, so that the network can stop there."""
    count = 0

    def handle(output: Tapped) -> None:
        nonlocal count
        take(rows := output.rows())
        count += len(rows)
        if once:
            raise _Enough

    tap = Tap(network, place, handle, first=True)
    try:
        with isolated(), in_mode(network, training=False):
            for batch in batches:
                with suppress(_Enough):
                    run_network(network, batch, call)
    finally:
        tap.remove()
    if not count:
        raise InputError(
            f'"{place.at}" gave no vector: there was no batch, or it was never called.'
        )


def weights_below(network: nn.Module, place: Place, batch: Any, call: Call | None) -> list[str]:
    """The names of the weights that the vectors at this place depend on, tied ones among them."""
    make_ordinary(network)
    named = {name: each for name, each in network.named_parameters() if each.is_floating_point()}
    before = {name: weight.requires_grad for name, weight in named.items()}
    nodes: list[Any] = []
    bare = place._replace(mask=None, condition=None)
    tap = Tap(network, bare, lambda output: nodes.append(output.x.grad_fn), first=True)
    try:
        for weight in named.values():
            weight.requires_grad_(True)
        with isolated(), torch.enable_grad(), in_mode(network, training=False):
            run_network(network, ordinary_batch(batch), call)
    finally:
        tap.remove()
        for name, weight in named.items():
            weight.requires_grad_(before[name])
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    reached = {node.variable for node in seen if hasattr(node, "variable")}
    return [name for name, weight in named.items() if weight in reached]


def run_network(network: nn.Module, batch: Any, call: Call | None) -> object:
    def moved(value: Any) -> Any:
        weight = next(network.parameters(), None)
        return (
            value.to(weight.device) if isinstance(value, Tensor) and weight is not None else value
        )

    if call is not None:
        return call(batch)
    if isinstance(batch, Mapping):
        return network(**{name: moved(value) for name, value in batch.items()})
    given = batch if isinstance(batch, tuple | list) else [batch]
    try:
        inspect.signature(network.forward).bind(*given)
    except TypeError as error:
        raise InputError(
            f"The network cannot be called with a batch of {len(given)} items: {error}. If the "
            "batch has labels too, pass call=lambda batch: network(batch[0])."
        ) from error
    return network(*map(moved, given))
