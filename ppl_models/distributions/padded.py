"""A distribution over each sentence, joined into one over a padded document."""

from typing import Any, ClassVar

import torch
from pyro.distributions import Normal, TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.errors import InputError


class Padded(TorchDistribution):
    """`base` where `mask` is True, and a standard normal at padding.

    The prior pads in the same way, so padding cancels from the ELBO and the importance weights.

    Args:
        base: Has batch shape [..., documents, sentences] and event shape [dim].
        mask: [documents, sentences], False at padding.

    Examples:
        >>> each = pyro.distributions.Normal(torch.zeros(3, 5, 2), 1.0).to_event(1)
        >>> ppl.Padded(each, torch.ones(3, 5, dtype=torch.bool)).event_shape
        torch.Size([5, 2])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.real, 2)

    def __init__(self, base: Distribution, mask: Tensor) -> None:
        if len(base.event_shape) != 1:
            raise InputError(
                f"Padded takes a distribution over one sentence's vector, not one of event shape "
                f"{list(base.event_shape)}. For a Normal, call .to_event(1)."
            )
        shape = torch.broadcast_shapes(base.batch_shape, mask.shape)
        self.base = base if base.batch_shape == shape else base.expand(shape)
        self.sentence_mask = mask
        self.has_rsample = base.has_rsample
        self._last: tuple[Tensor, Tensor] | None = None  # a draw, and the base's own
        super().__init__(shape[:-1], shape[-1:] + base.event_shape, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "Padded":
        return Padded(self.base.expand((*batch_shape, self.event_shape[0])), self.sentence_mask)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        draw = self.base.rsample if self.has_rsample else self.base.sample
        value = draw(sample_shape)
        self._last = (self.fill(value, torch.randn_like(value)), value)
        return self._last[0]

    def log_prob(self, value: Tensor) -> Tensor:
        padding = Normal(0.0, 1.0, validate_args=False).log_prob(value).sum(-1)
        # A flow scores the very tensor that it drew from its cache, and any other by inversion.
        if self._last is not None and value is self._last[0]:
            value = self._last[1]
        else:
            value = without_padding(value, self.sentence_mask)
        return torch.where(self.sentence_mask, self.base.log_prob(value), padding).sum(-1)

    @property
    def mean(self) -> Tensor:
        return self.fill(self.base.mean, 0.0)

    @property
    def variance(self) -> Tensor:
        return self.fill(self.base.variance, 1.0)

    def fill(self, values: Tensor, padding: Tensor | float) -> Tensor:
        return torch.where(self.sentence_mask[..., None], values, padding)


def without_padding(value: Tensor, mask: Tensor) -> Tensor:
    """With the first sentence's vector at padding, whose own may lie outside a support."""
    return torch.where(mask[..., None], value, value[..., :1, :])
