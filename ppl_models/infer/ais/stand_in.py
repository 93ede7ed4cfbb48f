"""A cheap stand-in for a model, on which annealing runs in the model's place."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.infer.traces import Program


@runtime_checkable
class OffersStandIn(Protocol):
    def has_stand_in(self, batch: Any, /) -> bool:
        """Whether `stand_in` serves this batch. If so, the default estimator is "ais"."""

    def stand_in(self, batch: Any, latents: Mapping[str, Tensor], /) -> Program:
        """A Pyro model with the same latents and prior, and a likelihood that costs less.

        It should be near this model's around `latents`, which have a first dimension of draws.
        Its errors cost precision, and never bias the estimate. If it has a method
        `adapt(batch, latents)`, that is given new draws as the search for the posterior goes on.
        """


def has_stand_in(model: Any, batch: Any) -> bool:
    return isinstance(model, OffersStandIn) and model.has_stand_in(batch)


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
