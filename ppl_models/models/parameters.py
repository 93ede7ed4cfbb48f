"""Show a module's parameters to Pyro without meeting another module's in its global store."""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import pyro
import torch
from torch import nn

_names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_instances: Counter[str] = Counter()


def follow(model: Any, guide: Any) -> None:
    """Move a guide to its model's device, which `model.cuda()` alone does not."""
    weight = next(guide.parameters(), None) if isinstance(guide, nn.Module) else None
    if weight is not None and weight.device != getattr(model, "device", weight.device):
        guide.to(model.device)


def register(module: nn.Module) -> None:
    """`pyro.module` under a name for this instance alone: HTHVAE_1, HTHVAE_2 and so on.

    Under a shared name the store would hand SVI the first instance's tensors, and the second
    would train nothing.
    """
    if not torch.is_grad_enabled():
        return  # nothing trains, so the store need not keep the module alive
    if module not in _names:
        kind = type(module).__name__
        _instances[kind] += 1
        _names[module] = f"{kind}_{_instances[kind]}"
    store = pyro.get_param_store()
    for path, parameter in module.named_parameters():
        if parameter.requires_grad:
            name = pyro.params.param_with_module_name(_names[module], path)
            if name in store and store[name] is not parameter:  # a part was replaced
                del store[name]
            pyro.param(name, parameter)
