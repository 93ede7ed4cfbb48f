"""Hooks that hand a submodule's output or input, with its mask and condition, to a function."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from ppl_models.data.vectors import Rows
from ppl_models.errors import InputError

USUAL_MASK, _DECODER_MASK = "attention_mask", "decoder_attention_mask"
# The name of an argument of the network or else of the submodule, or a function of the network's.
Argument = str | Callable[..., Tensor] | None
Side = Literal["output", "input"]


class Place(NamedTuple):
    at: str  # the submodule's name
    mask: Argument = USUAL_MASK
    condition: Argument = None
    side: Side = "output"  # the input is its first argument


class Tapped(NamedTuple):
    x: Tensor  # [..., dim]
    mask: Tensor  # [...]: False at padding
    condition: Tensor | None  # [..., condition_dim]

    def rows(self) -> Rows:
        """Without the padding, in float32 and with no gradient."""
        h = None if self.condition is None else self.condition[self.mask].detach().float()
        return Rows(self.x[self.mask].detach().float(), h)


class Tap:
    """What `handle` returns, unless that is None, takes the tensor's place.

    first: see it before any other hook does.
    """

    def __init__(
        self,
        network: nn.Module,
        place: Place,
        handle: Callable[[Tapped], Tensor | None],
        first: bool = False,
    ) -> None:
        self.place, self.handle = place, handle
        self._call: tuple[nn.Module, Any, Any] | None = None
        self._running = False
        if place.side not in get_args(Side):
            raise InputError(f'side is "output" or "input", not {place.side!r}.')
        part = submodule(network, place.at)
        # In evaluation, torch's TransformerEncoder would pass its layers nested tensors.
        self._nesting = [m for m in network.modules() if getattr(m, "use_nested_tensor", False)]
        self._set_nesting(False)
        # In a model of transformers that has both, the usual mask is the encoder's.
        has_both = getattr(getattr(network, "config", None), "is_encoder_decoder", False)
        self._in_decoder = has_both and "decoder" in place.at.split(".")
        self._hooks = [
            network.register_forward_pre_hook(self._enter, with_kwargs=True),
            part.register_forward_hook(self._take_output, with_kwargs=True, prepend=first)
            if place.side == "output"
            else part.register_forward_pre_hook(self._take_input, with_kwargs=True, prepend=first),
            network.register_forward_hook(self._leave, always_call=True),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._set_nesting(True)

    def _set_nesting(self, allowed: bool) -> None:
        for each in self._nesting:
            vars(each)["use_nested_tensor"] = allowed

    def _enter(self, network: nn.Module, args: Any, kwargs: Any) -> None:
        self._call, self._running = (network, args, kwargs), True

    def _leave(self, network: nn.Module, *_: object) -> None:
        # Gradient checkpointing runs the submodule again later, and needs the same mask.
        if not (network.training and torch.is_grad_enabled()):
            self._call = None
        self._running = False

    def _take_output(self, part: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        new = self._take(output[0] if type(output) is tuple else output, part, args, kwargs)
        return (new, *output[1:]) if new is not None and type(output) is tuple else new

    def _take_input(self, part: nn.Module, args: Any, kwargs: Any) -> Any:
        name = next(iter(inspect.signature(part.forward).parameters), "")
        if (new := self._take(args[0] if args else kwargs.get(name), part, args, kwargs)) is None:
            return None
        return ((new, *args[1:]), kwargs) if args else (args, kwargs | {name: new})

    def _take(self, x: object, part: nn.Module, args: Any, kwargs: Any) -> Tensor | None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise InputError(
                f'"{self.place.at}" {"gives" if self.place.side == "output" else "takes"} a '
                f"{type(x).__name__}, not a tensor of real numbers. Name a submodule inside it."
            )
        in_call = self._call is not None and (self._running or torch.is_grad_enabled())
        calls = [self._call] * in_call + [(part, args, kwargs)]
        is_decoders = self._in_decoder and self.place.mask == USUAL_MASK
        mask = self._mask(x, _resolve(_DECODER_MASK if is_decoders else self.place.mask, calls))
        condition = self._condition(x, _resolve(self.place.condition, calls))
        return self.handle(Tapped(x, mask, condition))

    def _mask(self, x: Tensor, mask: Tensor | None) -> Tensor:
        # One vector for each text, as from a pooler, has no padding.
        if mask is None or (self.place.mask == USUAL_MASK and mask.dim() >= x.dim()):
            return x.new_ones(x.shape[:-1], dtype=torch.bool)
        if self.place.mask == USUAL_MASK and mask.dim() == 2:
            mask = mask[:, -x.shape[1] :]  # with a cache, it covers the earlier positions too
        if isinstance(self.place.mask, str) and self.place.mask.endswith("padding_mask"):
            mask = mask == 0  # torch's masks of this name mark the padding
        if mask.shape != x.shape[:-1]:
            raise InputError(
                f'The mask has shape {[*mask.shape]}, and "{self.place.at}" gives {[*x.shape]}. '
                "Pass a function as mask, or None."
            )
        return mask.to(x.device, torch.bool)

    def _condition(self, x: Tensor, h: Tensor | None) -> Tensor | None:
        if h is None:
            return None
        if h.dim() < 2 or h.shape[:-1] != x.shape[: min(h.dim(), x.dim()) - 1]:
            raise InputError(
                f'The condition has shape {[*h.shape]}, and "{self.place.at}" gives {[*x.shape]}. '
                "It needs a vector for each of those, or for each row of the batch."
            )
        h = h.reshape(*h.shape[:-1], *[1] * (x.dim() - h.dim()), -1)
        return h.to(x.device).expand(*x.shape[:-1], -1)


def submodule(network: nn.Module, name: str) -> nn.Module:
    parts = dict(network.named_modules())
    if name not in parts:
        close = [each for each in parts if each.endswith(f".{name}")] or get_close_matches(
            name, parts
        )
        hint = f' Did you mean "{close[0]}"?' if close else " See its named_modules()."
        raise InputError(f'The network has no submodule "{name}".{hint}')
    return parts[name]


def _resolve(wanted: Argument, calls: list[Any]) -> Tensor | None:
    if wanted is None:
        return None
    if callable(wanted):
        _, args, kwargs = calls[0]
        return wanted(*args, **kwargs)
    for module, args, kwargs in calls:
        bound = inspect.signature(module.forward).bind_partial(*args, **kwargs)
        bound.apply_defaults()
        if wanted in (named := {**bound.arguments, **kwargs}):
            return named[wanted]
    if wanted in (USUAL_MASK, _DECODER_MASK):
        return None
    raise InputError(f'Neither the network nor the submodule was given an argument "{wanted}".')
