"""The guide of Optimus and of hVAE, whose latents each stand for a whole document."""

from collections.abc import Iterable
from typing import Any

import pyro
import torch
from pyro.distributions import Normal
from torch import nn

from ppl_models.text.batch import Batch
from ppl_models.text.encoders.summary import SummaryConvolution
from ppl_models.text.layers import principal_map
from ppl_models.text.pretrained import Source

from .base import EncoderGuide

_FIRST_SCALE = 0.3


class DocumentGuide(EncoderGuide):
    """A diagonal Normal for each of the model's `latent_dims`.

    Args:
        model, encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

    Examples:
        >>> list(ppl.guides.DocumentGuide(ppl.HVAE("distilbert/distilgpt2")).heads)
        ['z_2', 'z_1']
    """

    needs = "latent_dims"

    def __init__(
        self,
        model: Any,
        *,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
    ) -> None:
        super().__init__(
            model, encoder=encoder, encoder_width=encoder_width, encoder_layers=encoder_layers
        )
        self.heads = nn.ModuleDict({site: self.head(n) for site, n in model.latent_dims.items()})
        self.to(model.device)

    @torch.no_grad()
    def start_from_batches(self, batches: Iterable[Batch]) -> None:
        """Make each site the principal components of the encoder's features for these texts.

        `fit` calls this for a new model, so that the latents mean something from the first step. A
        guide that has been started or trained stays as it is.
        """
        if any(head.get_parameter("mlp.4.bias").any() for head in self.heads.values()):
            return
        for part in self.encoder.modules():
            if isinstance(part, SummaryConvolution):
                part.start_as_bag()
        features = torch.cat([self.encoder(batch) for batch in batches])
        for site, head in self.heads.items():
            own: Any = head
            own.start_as(*principal_map(features, self.model.latent_dims[site]), _FIRST_SCALE)

    def forward(self, batch: Batch) -> None:
        """q(z | x), or q(z_2 | x) q(z_1 | x)"""
        document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            for site, head in self.heads.items():
                pyro.sample(site, Normal(*head(document)).to_event(1))
