"""The guide of Optimus and of hVAE, whose latents each stand for a whole document."""

from typing import Any

import pyro
from pyro.distributions import Normal
from torch import nn

from ppl_models.data.batch import Batch

from .base import EncoderGuide


class DocumentGuide(EncoderGuide):
    """The options are those of `EncoderGuide`."""

    needs = "latent_dims"

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.heads = nn.ModuleDict({site: self.head(n) for site, n in model.latent_dims.items()})
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z | x), or q(z_2 | x) q(z_1 | x)"""
        document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            for site, head in self.heads.items():
                pyro.sample(site, Normal(*head(document)).to_event(1))
