"""Training in several processes: Accelerate's DDP, and which of its settings we honour."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppl_models import processes
from ppl_models.errors import InputError
from ppl_models.train.config import TrainConfig

_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
_OFF = ("false", "no", "0", "")
# What `accelerate launch` sets: its name in a configuration, the values that we honour, and advice.
_SETTINGS = {
    "ACCELERATE_USE_DEEPSPEED": ("DeepSpeed", _OFF, "Use DDP or FSDP."),
    "ACCELERATE_USE_MEGATRON_LM": ("Megatron-LM", _OFF, "Use DDP or FSDP."),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("parallelism_config", _OFF, "Use DDP or FSDP."),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", _OFF, "Set it to no."),
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", (*_OFF, *_PRECISIONS), "Use bf16 or fp16."),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (
        *("gradient_accumulation_steps", ("1", "auto")),
        "Give the whole --batch-size, and a --micro-batch-size.",
    ),
}
_BY_LAYER = "Each layer of the decoder is sharded."
_FSDP_SETTINGS = {
    "FSDP_VERSION": ("fsdp_version", ("2",), "Set it to 2."),
    "FSDP_OFFLOAD_PARAMS": ("fsdp_offload_params", _OFF, "Turn it off."),
    "FSDP_FORWARD_PREFETCH": ("fsdp_forward_prefetch", (*_OFF, "none"), "Turn it off."),
    "FSDP_AUTO_WRAP_POLICY": ("fsdp_auto_wrap_policy", ("transformer_based_wrap",), _BY_LAYER),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": ("fsdp_transformer_layer_cls_to_wrap", _OFF, _BY_LAYER),
    "FSDP_IGNORED_MODULES": ("fsdp_ignored_modules", _OFF, _BY_LAYER),
    "FSDP_RESHARD_AFTER_FORWARD": (
        *("fsdp_reshard_after_forward", ("true", "full_shard", "1")),
        "Set it to true.",
    ),
    "FSDP_ACTIVATION_CHECKPOINTING": (
        *("fsdp_activation_checkpointing", _OFF),
        "Pass --gradient-checkpointing instead.",
    ),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": (
        *("fsdp_activation_checkpointing_offload", _OFF),
        "Turn it off.",
    ),
}


def wants_sharding() -> bool:
    return os.getenv("ACCELERATE_USE_FSDP", "").lower() == "true" and processes.count() > 1


def as_launched(config: TrainConfig) -> TrainConfig:
    """With the precision that `accelerate launch` was given. What we would ignore is refused."""
    if processes.is_alone():  # the user's own script is what was launched
        return config
    for variable, (name, honoured, advice) in (
        _SETTINGS | (_FSDP_SETTINGS if wants_sharding() else {})
    ).items():
        if (value := os.getenv(variable)) is not None and value.lower() not in honoured:
            raise InputError(
                f"Accelerate's {name} is set to {value}, which is not supported. {advice}"
            )
    precision = _PRECISIONS.get(os.getenv("ACCELERATE_MIXED_PRECISION", "").lower())
    if precision and config.precision not in ("auto", precision):
        raise InputError(
            f"Accelerate's mixed_precision asks for {precision}, and precision is "
            f"{config.precision}. Set one of them."
        )
    return config.model_copy(update={"precision": precision or config.precision})


class _Loss(nn.Module):
    """DDP wants one module whose `forward` makes the loss. A Pyro ELBO calls two, several times."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class DataParallel:
    """Averages these weights' gradients over the processes, while the backward pass runs.

    In a lone process, or with no weights, it does nothing.
    """

    def __init__(self, weights: list[nn.Parameter], device: torch.device) -> None:
        self.loss: nn.Module = _Loss(weights)
        self.accelerator: Any = None
        if processes.count() > 1 and weights:
            self.accelerator = _accelerator(device)
            self.loss = self.accelerator.prepare_model(self.loss, device_placement=False)

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        is_exchanged = self.accelerator is not None and torch.is_grad_enabled()
        return self.loss(compute) if is_exchanged else compute()

    def synchronising(self, is_last: bool) -> AbstractContextManager[object]:
        """Around a micro-batch's two passes. Gradients are exchanged in the last one alone."""
        waits = self.accelerator is not None and not is_last
        return self.accelerator.no_sync(self.loss) if waits else nullcontext()


def _accelerator(device: torch.device) -> Any:
    from accelerate import Accelerator  # slow to import
    from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs, patch_environment

    # Its autocast would cover the latents' densities too, and its FSDP all of the weights.
    handlers = [
        AutocastKwargs(enabled=False),
        DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True),
    ]
    with patch_environment(accelerate_use_fsdp="false", accelerate_mixed_precision="no"):
        accelerator = Accelerator(cpu=device.type == "cpu", kwargs_handlers=handlers)
    if not accelerator.distributed_type.value.startswith("MULTI_"):
        raise InputError(
            f"This script has made an Accelerator of its own, of the type "
            f"{accelerator.distributed_type.value}. Call fit without one."
        )
    return accelerator
