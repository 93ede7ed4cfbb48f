"""Where the weights are while they train: on a device, in 16 bits if frozen, or sharded."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ppl_models import processes
from ppl_models.errors import InputError
from ppl_models.hardware import pick_device, pick_precision
from ppl_models.infer.mode import device_of
from ppl_models.infer.precision import large_networks_in
from ppl_models.isolation import make_ordinary, plain_torch
from ppl_models.train.config import GradientCheckpointing, TrainConfig
from ppl_models.train.parallel import wants_sharding
from ppl_models.train.weights import set_weights, weights_of, whole


@contextmanager
def placed(networks: nn.Module, config: TrainConfig) -> Iterator[None]:
    """In this block they can train, whatever the caller's autocast or mode of gradients."""
    # In a lone process, auto keeps the accelerator that the model is on.
    device = device_of(networks)
    if config.device != "auto" or device.type == "cpu" or processes.count() > 1:
        device = pick_device(config.device)
    processes.require_exchange_on(device)
    large = large_networks_in(networks)
    make_ordinary(networks)
    with plain_torch(), torch.enable_grad(), ExitStack() as stack:
        # Rounding would change a model that is to stay as it is.
        precision = pick_precision(config.precision, device)
        if precision != torch.float32 and not config.trains_guide_alone:
            for part in large:
                stack.enter_context(part.frozen_in(precision))
        if wants_sharding():
            lists = [layers for part in large for layers in part.layer_lists()]
            stack.enter_context(_sharded(networks, lists, device))
        if isinstance(config, GradientCheckpointing) and config.gradient_checkpointing:
            pretrained = [part for part in large if part.is_pretrained]
            if not pretrained:
                raise InputError(
                    "gradient_checkpointing is for pretrained networks, and this has none."
                )
            for part in pretrained:
                stack.enter_context(part.checkpointed())
        networks.to(device)
        yield


@contextmanager
def _sharded(networks: nn.Module, lists: list[Any], device: torch.device) -> Iterator[None]:
    """FSDP's copies stand in for these layers, which wait on the CPU. All ends on the CPU.

    The other weights stay whole in each process, since a model reads some outside any `forward`.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, share_comm_ctx

    if not lists:
        raise InputError(
            "FSDP shards the layers of a pretrained causal decoder, and this model has none. "
            "Launch it without FSDP."
        )
    processes.copy_from_first(weights_of(networks.cpu()).values())  # LoRA starts at random
    mesh = init_device_mesh(device.type, (processes.count(),))
    originals = [(layers, at, layer) for layers in lists for at, layer in enumerate(layers)]
    for layers, at, layer in originals:
        layers[at] = fully_shard(copy.deepcopy(layer), mesh=mesh, reshard_after_forward=True)
    # Left to itself, each layer would hold its whole gradient until the backward pass ends.
    share_comm_ctx([layers[at] for layers, at, _ in originals])

    def gather() -> None:
        for layers, at, layer in originals:
            set_weights(layer, whole(weights_of(layers[at])))

    try:
        yield
    except (InputError, FloatingPointError):  # all processes meet these together
        gather()
        raise
    except BaseException as error:  # the others may be anywhere, so nothing can be gathered
        error.add_note("The decoder's layers in memory are untrained. Load the last checkpoint.")
        raise
    else:
        gather()
    finally:
        for layers, at, layer in originals:
            layers[at] = layer.train(layers[at].training)
        networks.cpu()
