"""A guide with the dependencies of the true posterior, as a correction to the prior."""

from typing import Any

import pyro
import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.chain import MarkovChain
from ppl_models.errors import InputError
from ppl_models.text.batch import Batch
from ppl_models.text.pretrained import Source

from .base import EncoderGuide


class Structured(EncoderGuide):
    """Each step is the prior's transition times a Gaussian factor for what the text says of z_i.

    That is the exact posterior's form when the model is linear.

    Args:
        model, encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

    Examples:
        >>> ppl.check_guide(model, ppl.guides.Structured(model), batch).smc
        True
    """

    look_ahead = True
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
        self.evidence = self.head(model.local_dim, extra=model.global_dim + model.local_dim)
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z_t | x) prod_i q(z_i | z_{i-1}, z_t, x)"""
        sentences, document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", Normal(*self.global_head(document)).to_event(1))
            context = MarkovChain.join(z_t.unsqueeze(-2), sentences)
            pyro.sample("z", MarkovChain(self.step, self.model.z_0, context, batch.sentence_mask))

    def step(self, z_previous: Tensor, context: Tensor) -> Distribution:
        """In proportion to p(z_i | z_{i-1}, z_t) exp(pull z_i - sharpness^2 z_i^2 / 2)"""
        prior = self.model.transition(z_previous, context[..., : self.model.global_dim])
        try:
            loc, variance = prior.mean, prior.variance
        except NotImplementedError:
            raise InputError(
                "The structured guide corrects the mean and variance of the model's transition, "
                f"and its {type(prior).__name__} gives none. Use another guide."
            ) from None
        pull, sharpness = self.evidence(torch.cat([z_previous, context], -1))
        precision = 1 / variance + sharpness**2
        return Normal((loc / variance + pull) / precision, precision.rsqrt()).to_event(1)
