"""A guide of HT-HVAE in which each sentence's latent is inferred given the document's."""

from typing import Any

import pyro
from pyro.distributions import Normal

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.padded import Padded
from ppl_models.text.batch import Batch
from ppl_models.text.pretrained import Source

from .base import EncoderGuide


class TopDown(EncoderGuide):
    """q(z_t | x) prod_i q(z_i | z_t, x_1..i), all diagonal Normals.

    Given z_t, a z_i need not explain again what the whole document is about.

    Args:
        model, encoder_width, encoder_layers: As for `EncoderGuide`.
        encoder: As for `EncoderGuide`, but its default is "evidence" in place of "bag".

    Examples:
        >>> ppl.check_guide(model, ppl.guides.TopDown(model), batch).closed_form
        {'z_t': True, 'z': True}
    """

    needs = "local_dim"
    prefers_evidence = True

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
        self.local_head = self.head(model.local_dim, extra=model.global_dim)
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z_t | x) prod_i q(z_i | z_t, x_1..i)"""
        sentences, document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", Normal(*self.global_head(document)).to_event(1))
            each = Normal(*self.local_head(MarkovChain.join(sentences, z_t.unsqueeze(-2))))
            pyro.sample("z", Padded(each.to_event(1), batch.sentence_mask))
