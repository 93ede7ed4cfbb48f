"""Attention with grouped queries, in memory that is linear in the length on CUDA too.

There, torch's kernel for grouped queries needs 16 bits and a recent GPU. Otherwise it falls back to
one that stores [heads, positions, positions]. Its other lean kernel takes float32, but needs a
head of keys for each head of queries.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_STOCK, _OURS = "sdpa", "sdpa_with_repeated_keys"


def use_lean_attention(network: Any) -> None:
    """For a network of transformers. Other kinds of attention stay as they are."""
    config = network.config.get_text_config()
    groups = getattr(config, "num_key_value_heads", None)
    if not groups or groups == config.num_attention_heads or config._attn_implementation != _STOCK:
        return
    # Sparse attention makes its mask only under the stock name. With a mask, keys are repeated.
    if any("sparse" in kind for kind in getattr(config, "layer_types", None) or ()):
        return
    for part in network.modules():
        if isinstance(part, PreTrainedModel) and part.config is config:  # not a tower for images
            part.set_attn_implementation(_OURS)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any
) -> Any:
    """Each is [rows, heads, positions, width]. A step of generation has one query, and is lean."""
    stock = AttentionInterface()[_STOCK]
    if query.device.type != "cuda" or query.shape[2] == 1:
        return stock(module, query, key, value, *arguments, **options)
    key, value = (e.repeat_interleave(query.shape[1] // e.shape[1], 1) for e in (key, value))
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return stock(ungrouped, query, key, value, *arguments, **options)


AttentionInterface.register(_OURS, _attention)
AttentionMaskInterface.register(_OURS, AttentionMaskInterface()[_STOCK])
