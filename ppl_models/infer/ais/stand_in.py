"""A cheap stand-in for a model, on which annealing runs in the model's place."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.protocol import optional_method


class AdaptiveStandIn(ABC):
    """A stand-in that improves as the search for the posterior goes on."""

    @abstractmethod
    def adapt(self, batch: Any, latents: Mapping[str, Tensor]) -> None:
        """`latents` are new draws, in their first dimension."""


def has_stand_in(model: object, batch: Any) -> bool:
    serves = optional_method(model, "has_stand_in")
    return serves is not None and optional_method(model, "stand_in") is not None and serves(batch)


class Quadratic(TorchDistribution):
    """A log-likelihood to second order in its `inputs`, up to a constant. It ignores the value.

    With d = inputs - centre, it is the sum over groups of gradient . d - d . fisher d / 2.

    inputs: [..., documents, groups, width]; centre, gradient: [documents, groups, width];
    fisher: [documents, groups, curved, curved], for the first inputs. It is linear in the others.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.real, 1)

    def __init__(
        self, inputs: Tensor, centre: Tensor, gradient: Tensor, fisher: Tensor, event: torch.Size
    ) -> None:
        self.inputs = inputs.expand(torch.broadcast_shapes(inputs.shape, centre.shape))
        self.centre, self.gradient, self.fisher = centre, gradient, fisher
        super().__init__(self.inputs.shape[:-2], event, validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "Quadratic":
        inputs = self.inputs.expand(*batch_shape, -1, -1)
        return Quadratic(inputs, self.centre, self.gradient, self.fisher, self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        d = self.inputs - self.centre
        curved = d[..., : self.fisher.shape[-1]]
        pulled = torch.einsum("...ngp,ngpq->...ngq", curved, self.fisher)
        return (self.gradient * d).sum((-1, -2)) - (pulled * curved).sum((-1, -2)) / 2
