"""A hidden Markov model of sentence latents, with its discrete states summed out."""

from typing import Any, ClassVar

import torch
from pyro.distributions import Categorical, MixtureSameFamily, TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.padded import Padded


class HiddenMarkovChain(TorchDistribution):
    """sum_s prod_i p(s_i | s_{i-1}) p(z_i | s_i), with a standard normal at padding.

    It is one distribution over all of a document's z_i, so every guide of `z` serves it.

    Args:
        initial: The logits of s_1, [..., states].
        transition: The logits of s_i for each s_{i-1}, [..., states, states].
        emission: p(z_i | s_i), with batch shape [..., states] and event shape [dim].
        mask: [documents, sentences], False at padding. The leading dimensions of the other
            arguments broadcast against its documents.

    Examples:
        >>> emission = pyro.distributions.Normal(torch.randn(4, 2), 1.0).to_event(1)
        >>> mask = torch.ones(3, 5, dtype=torch.bool)
        >>> chain = ppl.HiddenMarkovChain(torch.zeros(4), torch.eye(4), emission, mask)
        >>> chain.state_probs(chain.sample()).shape
        torch.Size([3, 5, 4])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self, initial: Tensor, transition: Tensor, emission: Distribution, mask: Tensor
    ) -> None:
        leading = (initial.shape[:-1], transition.shape[:-2], emission.batch_shape[:-1])
        shape = torch.broadcast_shapes(*leading, mask.shape[:-1])
        self.initial, self.transition = initial.log_softmax(-1), transition.log_softmax(-1)
        self.emission, self.sentence_mask = emission, mask
        super().__init__(shape, mask.shape[-1:] + emission.event_shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "HiddenMarkovChain":
        initial = self.initial.expand(*batch_shape, -1)
        return HiddenMarkovChain(initial, self.transition, self.emission, self.sentence_mask)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape, (sentences, dim) = (*sample_shape, *self.batch_shape), self.event_shape
        z = self.initial.new_zeros(*shape, sentences, dim)
        for i in range(sentences):
            z[..., i, :] = self.conditionals(z).sample()[..., i, :]
        return z

    def log_prob(self, value: Tensor) -> Tensor:
        return self.conditionals(value).log_prob(value)

    def conditionals(self, value: Tensor) -> Padded:
        """The mixture p(z_i | z_1..i-1) of each sentence, given the earlier ones in `value`."""
        predicted = self._predicted(self._log_emissions(value))
        return Padded(_Mixtures(predicted, self.emission), self.sentence_mask)

    def state_probs(self, value: Tensor) -> Tensor:
        """p(s_i | z_1..n), as [..., documents, sentences, states].

        Args:
            value: The z_i, as [..., documents, sentences, dim].
        """
        emissions = self._log_emissions(value) * self.sentence_mask[..., None]
        later = [torch.zeros_like(emissions[..., 0, :])]  # log p(z_{i+1}..n | s_i)
        for emission in emissions.unbind(-2)[:0:-1]:
            later.append((self.transition + (emission + later[-1]).unsqueeze(-2)).logsumexp(-1))
        joint = self._predicted(emissions) + emissions + _stacked(later[::-1])
        return joint.softmax(-1)

    def _log_emissions(self, value: Tensor) -> Tensor:
        """[..., documents, sentences, states]"""
        z = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        return self.emission.log_prob(z.movedim(-2, 0).unsqueeze(-2)).movedim(0, -2)

    def _predicted(self, emissions: Tensor) -> Tensor:
        """The forward algorithm: log p(s_i | z_1..i-1), in the shape of `emissions`."""
        predicted = [self.initial]
        for emission in emissions.unbind(-2)[:-1]:
            filtered = (predicted[-1] + emission).log_softmax(-1)
            predicted.append((filtered.unsqueeze(-1) + self.transition).logsumexp(-2))
        return _stacked(predicted).expand_as(emissions)


def _stacked(by_sentence: list[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*by_sentence), -2)


class _Mixtures(TorchDistribution):
    """A mixture for each sentence, where a document's sentences share their components.

    `MixtureSameFamily` broadcasts components over leading dimensions only, so the sentences move
    to the front and back again.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(self, logits: Tensor, components: Any) -> None:
        first = logits.movedim(-2, 0)
        self.logits, self.components = logits, components
        self.mixtures = MixtureSameFamily(Categorical(logits=first), components.expand(first.shape))
        super().__init__(logits.shape[:-1], components.event_shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "_Mixtures":
        return _Mixtures(self.logits.expand(*batch_shape, -1), self.components)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.mixtures.sample(sample_shape).movedim(len(sample_shape), -2)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.mixtures.log_prob(value.movedim(-2, 0)).movedim(0, -1)

    @property
    def mean(self) -> Tensor:
        return self.mixtures.mean.movedim(0, -2)

    @property
    def variance(self) -> Tensor:
        return self.mixtures.variance.movedim(0, -2)
