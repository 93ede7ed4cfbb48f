"""The Markov chain of sentence latents, as one distribution and so one site."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.padded import Padded, without_padding
from ppl_models.errors import InputError


class MarkovChain(TorchDistribution):
    """prod_i step(z_i | z_{i-1}, context_i), with a standard normal at padding.

    It samples one sentence after another, and scores them all at once. So `step` must broadcast
    over leading dimensions, and must not be random itself: no dropout.

    Args:
        step: Maps z_{i-1} [..., dim] and context_i [..., width] to a distribution of event shape
            [dim].
        start: z_0, [dim] or [..., documents, dim].
        context: [..., documents, sentences or 1, width].
        mask: [documents, sentences], False at padding.

    Examples:
        >>> def step(z_previous, context):
        ...     return pyro.distributions.Normal(z_previous + context, 1.0).to_event(1)
        >>> mask = torch.ones(3, 5, dtype=torch.bool)
        >>> ppl.MarkovChain(step, torch.zeros(2), torch.ones(3, 1, 2), mask).sample().shape
        torch.Size([3, 5, 2])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self,
        step: Callable[[Tensor, Tensor], Distribution],
        start: Tensor,
        context: Tensor,
        mask: Tensor,
    ) -> None:
        shape = torch.broadcast_shapes((*start.shape[:-1], 1), context.shape[:-1], mask.shape)
        self.step, self.start, self.sentence_mask = step, start, mask
        self.context = context.expand(*shape, -1)
        super().__init__(shape[:-1], shape[-1:] + start.shape[-1:], validate_args=False)

    @staticmethod
    def join(*parts: Tensor) -> Tensor:
        """One context from several.

        Args:
            parts: Tensors, which are concatenated along their last dimension after the others
                are broadcast.
        """
        shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return torch.cat([part.expand(*shape, -1) for part in parts], -1)

    @cached_property
    def has_rsample(self) -> bool:
        first = self.context[..., 0, :]
        with torch.no_grad():
            return self.step(self.start.expand(*first.shape[:-1], -1), first).has_rsample

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "MarkovChain":
        context = self.context.expand(*batch_shape, -1, -1)
        return MarkovChain(self.step, self.start, context, self.sentence_mask)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        contexts = self.context.expand(*sample_shape, *self.context.shape)
        chain = [self.start.expand(*contexts.shape[:-2], -1)]
        for context in contexts.unbind(-2):
            step = self.step(chain[-1], context)
            if step.event_shape != self.event_shape[1:]:
                raise InputError(
                    f"A chain's step or transition gives the event shape {[*step.event_shape]}, "
                    f"not {[*self.event_shape[1:]]}. Check its size, and .to_event(1)."
                )
            step = step.expand(context.shape[:-1])
            chain.append(step.rsample() if step.has_rsample else step.sample())
        z = torch.stack(chain[1:], -2)
        return torch.where(self.sentence_mask[..., None], z, torch.randn_like(z))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.conditionals(value).log_prob(value)

    def conditionals(self, value: Tensor) -> Padded:
        """The distribution of each z_i, given the z_{i-1} in `value`."""
        shape = torch.broadcast_shapes(value.shape[:-2], self.batch_shape)
        start = self.start.expand(*shape, -1).unsqueeze(-2)
        real = without_padding(value, self.sentence_mask).expand(*shape, -1, -1)
        previous = torch.cat([start, real[..., :-1, :]], -2)
        return Padded(self.step(previous, self.context.expand(*shape, -1, -1)), self.sentence_mask)
