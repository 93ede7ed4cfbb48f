"""The state that a model and its guide run in: mode, device and Pyro's store."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import pyro
import torch
from torch import Tensor, nn

from ppl_models.data.corpus import Corpus
from ppl_models.data.seen import digests_of_texts, trained_on
from ppl_models.data.vectors import Vectors
from ppl_models.infer.precision import computing_in, remembering
from ppl_models.isolation import isolated, make_ordinary, one_at_a_time, ordinary_batch
from ppl_models.seeding import seeded

_names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_instances: Counter[str] = Counter()


def modules_among(*callables: object) -> nn.ModuleList:
    return nn.ModuleList(each for each in callables if isinstance(each, nn.Module))


def device_of(*callables: object) -> torch.device:
    """That of the first weight or buffer, or the CPU if there is none."""
    modules = (each for each in callables if isinstance(each, nn.Module))
    tensors = (tensor for each in modules for tensor in chain(each.parameters(), each.buffers()))
    first = next(tensors, None)
    return torch.device("cpu") if first is None else first.device


def follow(model: object, guide: object) -> None:
    """Move a guide to its model's device, which `model.cuda()` alone does not."""
    if isinstance(guide, nn.Module) and (device := device_of(model, guide)) != device_of(guide):
        guide.to(device)


def register(module: nn.Module, *_: object) -> None:
    """`pyro.module` under a name for this instance alone: HTHVAE_1, HTHVAE_2 and so on.

    Under a shared name the store would hand SVI the first instance's tensors, and the second
    would train nothing.
    """
    if not torch.is_grad_enabled() or (
        isinstance(module, SelfRegistering) and not module.needs_the_store
    ):
        return  # no optimiser of Pyro's will look, so the store need not keep the module alive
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


class SelfRegistering(nn.Module):
    """It registers its parameters whenever it is called, as Pyro's own ELBOs require."""

    needs_the_store = True

    def __init__(self) -> None:
        super().__init__()
        self.register_forward_pre_hook(register)


@contextmanager
def without_registering(*callables: object) -> Iterator[None]:
    """For an optimiser that holds the weights itself. Registering slows a small model's step."""
    parts = [each for each in callables if isinstance(each, SelfRegistering)]
    parts = [part for part in parts if part.needs_the_store]
    for part in parts:
        part.needs_the_store = False
    try:
        yield
    finally:
        for part in parts:
            part.needs_the_store = True


def note_trained_on(model: object, documents: Iterable[object]) -> None:
    if any(weight.requires_grad for weight in modules_among(model).parameters()):
        trained_on(model).update(digests_of_texts(documents))


def own_parameters(*callables: object) -> AbstractContextManager[object]:
    """Hide those entries of Pyro's store that a PyroModule would take in place of its weights."""
    taken = tuple(
        name.removesuffix("_unconstrained")
        for part in modules_among(*callables).modules()
        if isinstance(part, pyro.nn.PyroModule)
        for name, _ in part.named_parameters()
    )
    if not taken:
        return nullcontext()
    store = pyro.get_param_store()
    others = {
        part: {
            name: each
            for name, each in held.items()
            if not name.replace("$$$", ".").endswith(taken)
        }
        for part, held in store.get_state().items()
    }
    return store.scope(others)


@contextmanager
def switched_to(training: bool, module: nn.Module) -> Iterator[None]:
    """Put it in training or evaluation mode, and each part back afterwards."""
    before = [(part, part.training) for part in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for part, was_training in before:
            part.training = was_training


@contextmanager
def in_mode(*callables: object, training: bool) -> Iterator[None]:
    """`switched_to` for those that are modules, with all else that the mode needs."""
    modules = modules_among(*callables)
    with (
        one_at_a_time(),
        switched_to(training, modules),
        nullcontext() if training else own_parameters(*modules),
        differentiable_rnns(*callables),
    ):
        yield


def differentiable_rnns(*callables: object) -> AbstractContextManager[None]:
    """cuDNN has no backward pass for an RNN in evaluation mode, so it is off if they may have one.

    A function may call any module.
    """
    has_function = any(callable(each) and not isinstance(each, nn.Module) for each in callables)
    parts = modules_among(*callables).modules()
    if has_function or any(isinstance(each, nn.RNNBase) and not each.training for each in parts):
        return without_cudnn()
    return nullcontext()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """`cudnn.flags` would do this, but it fails once a user has set `fp32_precision`."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def evaluating(model: object, guide: object, seed: int | None) -> Iterator[None]:
    """The pair in evaluation mode and on one device, `isolated`, and drawing from `seed`."""
    with isolated():
        follow(model, guide)
        make_ordinary(modules_among(model, guide))
        with (
            in_mode(model, guide, training=False),
            seeded(seed, device_of(model, guide)),
            computing_in(torch.float32, modules_among(model, guide)),
            remembering(),
        ):
            yield


def frozen(*callables: object) -> AbstractContextManager[None]:
    """In this block no weight of those that are modules takes a gradient."""
    make_ordinary(modules := modules_among(*callables))
    return frozen_weights(modules.parameters())


@contextmanager
def frozen_weights(weights: Iterable[nn.Parameter]) -> Iterator[None]:
    training = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
    try:
        yield
    finally:
        for weight in training:
            weight.requires_grad_(True)


def collated(model: Any, documents: Iterable[Any], device: torch.device) -> Any:
    """The model's batch of these documents. Plain tensors in it are moved to `device`."""
    with isolated():
        given = documents if isinstance(documents, Vectors) else list(documents)
        batch = model.collate(given)
        if not isinstance(documents, Corpus):  # other items may be tensors from inference mode
            batch = ordinary_batch(batch)
        return batch if device.type == "cpu" else map_tensors(lambda each: each.to(device), batch)


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Apply it to a tensor, or to those in tuples, lists and dicts. Other things stay."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, dict):
        return {name: map_tensors(function, each) for name, each in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [map_tensors(function, each) for each in batch]
        is_named = isinstance(batch, tuple) and hasattr(batch, "_fields")
        return type(batch)(*parts) if is_named else type(batch)(parts)
    return batch
