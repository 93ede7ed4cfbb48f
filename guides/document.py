"""The guide of Optimus and of hVAE, whose latents each stand for a whole document."""

from typing import Any

import pyro
from pyro.distributions import Normal
from torch import nn

from ppl_models.text.batch import Batch
from ppl_models.text.pretrained import Source

from .base import EncoderGuide


class DocumentGuide(EncoderGuide):
    """A diagonal Normal for each of the model's `latent_dims`.

    Args:
        model, encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

    Example:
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

    def forward(self, batch: Batch) -> None:
        """q(z | x), or q(z_2 | x) q(z_1 | x)"""
        document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            for site, head in self.heads.items():
                pyro.sample(site, Normal(*head(document)).to_event(1))
