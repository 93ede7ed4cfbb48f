"""The HT-HVAE paper's guide: eq. 8, with the networks of eq. 14 to 17."""

from typing import Any

import pyro
from pyro.distributions import Normal
from torch import nn

from ppl_models.data.batch import Batch
from ppl_models.distributions.padded import Padded
from ppl_models.errors import InputError
from ppl_models.models.ht_hvae import HTHVAE
from ppl_models.models.parameters import register
from ppl_models.nets.gaussian import GaussianHead


class MeanField(nn.Module):
    """The options are `encoder` (bag, scratch, a hub name or a folder), `encoder_width` and
    `encoder_layers`."""

    def __init__(self, model: HTHVAE, **options: Any) -> None:
        super().__init__()
        if not hasattr(model, "make_encoder"):
            raise InputError(
                f"MeanField is a guide for HTHVAE and HTVAE, not {type(model).__name__}."
            )
        self.options = model.encoder_options(**options).model_dump()
        self.encoder = model.make_encoder(**self.options)
        width, shortcut = self.encoder.width, self.options["encoder"] == "bag"
        self.global_head = GaussianHead(width, model.global_dim, shortcut=shortcut)
        self.local_head = GaussianHead(width, model.local_dim, shortcut=shortcut)
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z_t | x) prod_i q(z_i | x_i)"""
        register(self)
        sentences, document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", Normal(*self.global_head(document)).to_event(1))
            each = Normal(*self.local_head(sentences)).to_event(1)
            pyro.sample("z", Padded(each, batch.sentence_mask))
