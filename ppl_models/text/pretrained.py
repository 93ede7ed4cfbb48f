"""A network of transformers with its tokenizer, from a hub name, a folder or a saved run."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import AutoConfig, AutoTokenizer, GradientCheckpointingLayer

from ppl_models.errors import InputError, counted, first_line
from ppl_models.hardware import float_type
from ppl_models.infer.precision import LargeNetwork
from ppl_models.run.storage import DescribedNetwork, stored_folder
from ppl_models.text.checkpoints import (
    dropout_rates,
    refuse_long_lists,
    require_embeddings,
    use_document_boundaries,
)

Source = str | os.PathLike[str]


class Described(DescribedNetwork):
    """A network's configuration and tokenizer. A run keeps a copy of each that it holds."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = os.fspath(source)
        self.config, self.tokenizer = load_description(source)
        self.check_vocabulary(special=False)

    def check_vocabulary(self, special: bool) -> None:
        size = getattr(self.config.get_text_config(), "vocab_size", None)
        if size and not stored_folder(self.source):  # a run that has been saved always opens
            require_embeddings(self.source, self.tokenizer, size, special)

    def save_description(self, folder: Path) -> None:
        """Everything but the weights, which a run stores with its others."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class Pretrained(Described, LargeNetwork):
    """`auto_class` is such as `AutoModel`. `dropout` replaces every rate in the configuration."""

    is_pretrained = True
    may_be_partly_used = True  # so check_guide does not ask for a gradient in all of it

    def __init__(self, source: Source, auto_class: Any, dropout: float = 0.0) -> None:
        super().__init__(source)
        config, stored = self.config, stored_folder(source)
        self._whole_rates = _tune(config.get_text_config(), dropout)
        # A configuration may name code, or an attention kernel to download: run neither.
        options = {"dtype": float_type(), "trust_remote_code": False}
        options |= {"attn_implementation": None, "experts_implementation": None}
        # Under Accelerate's FSDP, transformers would give only the first process its weights.
        with _explained(source), patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            if stored:
                self.network, loading = auto_class.from_config(config, **options), {}
            else:
                options |= {"use_kernels": False, "output_loading_info": True}
                self.network, loading = auto_class.from_pretrained(
                    _located(source), config=config, **options
                )
        self._missing = sorted(k for k in loading.get("missing_keys", ()) if "pooler." not in k)
        self.config = self.network.config
        self.train()

    def require_all_weights(self) -> None:
        """transformers fills missing ones at random. A pooler may be missing: we never use it."""
        if self._missing:
            raise InputError(
                f"{self.source} lacks {counted(len(self._missing), 'weight')} of a "
                f"{type(self.network).__name__}, such as {self._missing[0]}, which would be "
                "random. It was probably saved for another task. Choose a model that has them."
            )

    def save_description(self, folder: Path) -> None:
        config = copy.deepcopy(self.config)
        for part, name in dropout_rates(config.get_text_config()):
            if name in self._whole_rates:  # its class may refuse a fraction. Loading sets it again
                vars(part)[name] = 0
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def adapt(self, rank: int) -> None:
        """Freeze the network, and give each linear layer but the output's a LoRA of this rank."""
        if find_spec("peft") is None:
            raise InputError("LoRA needs: pip install peft")
        import peft

        settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # it sets that for GPT-2 itself
                peft.inject_adapter_in_model(settings, self.network)
        except ValueError as error:
            raise InputError(f"{self.source} cannot take LoRA: {first_line(error)}") from error

    @contextmanager
    def frozen_in(self, precision: torch.dtype) -> Iterator[None]:
        """In this block the matrices under LoRA's adapters have 16 bits. They stay so rounded."""
        layers = (part.base_layer for part in self.modules() if hasattr(part, "lora_A"))
        weights: list[Any] = [each.weight for each in cast(Any, layers)]
        weights = [each for each in weights if not each.requires_grad]
        for weight in weights:
            weight.data = weight.data.to(precision)
        self.stored_in = precision if weights else None
        try:
            yield
        finally:
            self.stored_in = None
            for weight in weights:
                weight.data = weight.data.to(float_type())

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        """In this block the network's layers keep only their inputs for the gradient."""
        if not self.network.supports_gradient_checkpointing:
            raise InputError(f"{self.source} does not support gradient_checkpointing.")
        with ExitStack() as stack:
            if not self.network.is_activation_checkpointing:
                self.network.activation_checkpointing_enable({"use_reentrant": False})
                self.network.disable_input_require_grads()  # or frozen layers would have work
                stack.callback(self.network.activation_checkpointing_disable)
            for layer in self.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    stack.enter_context(layer.register_forward_pre_hook(_count_as_training))
            yield


def _count_as_training(layer: nn.Module, _: object) -> None:
    """A frozen layer, in evaluation mode, would keep everything. Its parts stay in their mode."""
    layer.training |= torch.is_grad_enabled()


def load_description(source: Source) -> tuple[Any, Any]:
    """A network's configuration and tokenizer: a run's copies of them, while that run loads."""
    stored = stored_folder(source)
    with _explained(source):
        if stored:
            refuse_long_lists(stored)
        config = AutoConfig.from_pretrained(_located(stored or source), trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(
            _located(stored or source), trust_remote_code=False
        )
        # Where the tokenizer's files are missing, transformers makes an empty one.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise ValueError("It has no tokenizer.")
    if not stored:  # a run keeps the boundaries that it was trained with
        use_document_boundaries(tokenizer)
    return config, tokenizer


def _located(source: Source) -> str:
    return (
        str(Path(source).expanduser()) if os.fspath(source).startswith("~") else os.fspath(source)
    )


def _tune(config: Any, dropout: float) -> set[str]:
    """Returns the names of the rates that were stored as integers."""
    for name, value in config.to_dict().items():
        if value == "gelu_new":  # the same function, in one kernel
            setattr(config, name, "gelu_pytorch_tanh")
    rates = list(dropout_rates(config))
    whole = {name for part, name in rates if type(vars(part)[name]) is int}
    for part, name in rates:
        vars(part)[name] = float(dropout)  # MPT's class would refuse all but an integer
    return whole


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises the base class itself
        problem = (
            f"The run is damaged in {stored_folder(source)}."
            if stored_folder(source)
            else f'Cannot load the model "{source}". It must be a folder with a model and its '
            "tokenizer, or a name on huggingface.co that is cached or can be reached."
        )
        raise InputError(f"{problem} The cause: {first_line(error)}") from error
