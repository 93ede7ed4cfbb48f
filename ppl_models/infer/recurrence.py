"""A network that reads sentences in order, as a Pyro effect, so that SMC can take one at a time."""

from collections.abc import Callable
from typing import Any, Self

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

Recurrent = Callable[..., tuple[Tensor, Tensor]]


@effectful(type="recurrence")
def recurrence(network: Recurrent, *inputs: Tensor) -> Tensor:
    """The outputs of `network(*inputs, state=None)`, [..., sentences, width].

    Each input is [..., sentences or 1, width]. Beside its outputs, the network returns its last
    state, [..., width], from which it can go on.
    """
    return network(*inputs, state=None)[0]


class OneSentence(Messenger):
    """Around one run of a model after another, each `recurrence` computes the next sentence alone.

    Its outputs for earlier sentences are kept, and those for later ones are 0.
    """

    def __init__(self, sentences: int) -> None:
        super().__init__()
        self.sentences, self.at, self.calls = sentences, -1, 0
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # outputs and state, by call within a run

    def __enter__(self) -> Self:
        self.at, self.calls = self.at + 1, 0
        return super().__enter__()

    def reorder(self, ancestors: Tensor) -> None:
        """Each particle goes on from its ancestor, [particles, documents]."""
        documents = torch.arange(ancestors.shape[1], device=ancestors.device)
        for call, parts in self.kept.items():
            outputs, state = (
                each.expand(*ancestors.shape, *each.shape[-dims:])[ancestors, documents]
                for each, dims in zip(parts, (2, 1), strict=True)
            )
            self.kept[call] = outputs, state

    def _pyro_recurrence(self, message: dict[str, Any]) -> None:
        network, *inputs = message["args"]
        if max(each.shape[-2] for each in inputs) != self.sentences:
            return  # it reads something other than the sentences
        call, self.calls = self.calls, self.calls + 1
        outputs, state = self.kept.get(call, (None, None))
        own = (each.narrow(-2, min(self.at, each.shape[-2] - 1), 1) for each in inputs)
        new, state = network(*own, state=state)
        shape = (*new.shape[:-2], self.sentences, new.shape[-1])
        outputs = new.new_zeros(shape) if outputs is None else outputs
        outputs[..., self.at, :] = new[..., 0, :]
        self.kept[call] = outputs, state
        message["value"], message["done"] = outputs.clone(), True
