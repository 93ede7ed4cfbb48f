"""The HT-HVAE paper's guide: eq. 8, with the networks of eq. 14 to 17."""

from typing import Any

import pyro
from pyro.distributions import Normal

from ppl_models.data.batch import Batch
from ppl_models.distributions.padded import Padded

from .base import EncoderGuide


class MeanField(EncoderGuide):
    """The options are those of `EncoderGuide`."""

    needs = "local_dim"

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.global_head = self.head(model.global_dim)
        self.local_head = self.head(model.local_dim)
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z_t | x) prod_i q(z_i | x_i)"""
        sentences, document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", Normal(*self.global_head(document)).to_event(1))
            each = Normal(*self.local_head(sentences)).to_event(1)
            pyro.sample("z", Padded(each, batch.sentence_mask))
