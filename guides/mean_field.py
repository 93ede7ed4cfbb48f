"""The HT-HVAE paper's guide: eq. 8, with the networks of eq. 14 to 17."""

from typing import Any

import pyro
from pyro.distributions import Normal

from ppl_models.distributions.padded import Padded
from ppl_models.text.batch import Batch
from ppl_models.text.pretrained import Source

from .base import EncoderGuide


class MeanField(EncoderGuide):
    """q(z_t | x) prod_i q(z_i | x_i), all diagonal Normals.

    Args:
        model, encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

    Examples:
        >>> ppl.check_guide(model, ppl.guides.MeanField(model), batch).closed_form
        {'z_t': True, 'z': True}
    """

    needs = "local_dim"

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
