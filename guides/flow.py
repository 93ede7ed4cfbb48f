"""The paper's guide, with an inverse autoregressive flow (Kingma et al., 2016) at each latent."""

import warnings
from typing import Any

import pyro
import torch
from pydantic import Field
from pyro.distributions import Normal, TransformedDistribution
from pyro.distributions.transforms import AffineTransform, ConditionalAffineAutoregressive
from pyro.nn import ConditionalAutoRegressiveNN
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.distributions.padded import Padded
from ppl_models.settings import Settings
from ppl_models.text.batch import Batch
from ppl_models.text.pretrained import Source

from .base import EncoderGuide

_CONTEXT = 16  # numbers that a flow is told about the text
_HIDDEN = 128


class _Options(Settings):
    flows: int = Field(ge=1)


class Flow(EncoderGuide):
    """Noise passes through `flows` transforms, and is then scaled and shifted.

    It starts as `MeanField`.

    Args:
        flows: The number of transforms.
        model, encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

    Examples:
        >>> ppl.guides.Flow(model, flows=3).options["flows"]
        3
    """

    needs = "local_dim"

    def __init__(
        self,
        model: Any,
        flows: int = 2,
        *,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
    ) -> None:
        super().__init__(
            model, encoder=encoder, encoder_width=encoder_width, encoder_layers=encoder_layers
        )
        flows = self.options["flows"] = _Options.parse({"flows": flows}).flows
        self.global_head = self.head(model.global_dim)
        self.local_head = self.head(model.local_dim)
        self.global_flow = InverseAutoregressive(self.encoder.width, model.global_dim, flows)
        self.local_flow = InverseAutoregressive(self.encoder.width, model.local_dim, flows)
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z_t | x) prod_i q(z_i | x_i)"""
        sentences, document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", self.global_flow(document, *self.global_head(document)))
            each = self.local_flow(sentences, *self.local_head(sentences))
            pyro.sample("z", Padded(each, batch.sentence_mask))


class InverseAutoregressive(nn.Module):
    def __init__(self, features: int, dim: int, flows: int) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.Linear(features, _CONTEXT), nn.Tanh())
        orders = (torch.arange(dim), torch.arange(dim).flip(0))
        self.layers: Any = nn.ModuleList(_identity(orders[number % 2]) for number in range(flows))

    def forward(self, features: Tensor, loc: Tensor, scale: Tensor) -> Distribution:
        context = self.context(features)
        transforms = [layer.condition(context) for layer in self.layers]
        # Each remembers its input, so scoring a draw needs no inverse: one pass, not `dim`.
        transforms.append(AffineTransform(loc, scale, event_dim=1, cache_size=1))
        return TransformedDistribution(Normal(torch.zeros_like(loc), 1.0).to_event(1), transforms)


def _identity(order: Tensor) -> Any:
    """A transform that changes nothing until it is trained."""
    with warnings.catch_warnings(action="ignore"):  # Pyro's advice against one dimension
        network = ConditionalAutoRegressiveNN(
            len(order), _CONTEXT, [max(_HIDDEN, len(order))], permutation=order
        )
    nn.init.zeros_(network.layers[-1].weight)
    nn.init.zeros_(network.layers[-1].bias)
    return ConditionalAffineAutoregressive(network)
