"""The paper's guide, with correlations between the dimensions of each latent."""

from typing import Any

import pyro
from pydantic import Field
from pyro.distributions import LowRankMultivariateNormal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.distributions.padded import Padded
from ppl_models.settings import Settings
from ppl_models.text.batch import Batch
from ppl_models.text.pretrained import Source

from .base import EncoderGuide


class _Options(Settings):
    rank: int = Field(ge=1)


class LowRank(EncoderGuide):
    """Each covariance is a diagonal plus `rank` directions.

    Args:
        rank: The number of directions.
        model, encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

    Examples:
        >>> ppl.guides.LowRank(model, rank=2).options["rank"]
        2
    """

    needs = "local_dim"

    def __init__(
        self,
        model: Any,
        rank: int = 8,
        *,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
    ) -> None:
        super().__init__(
            model, encoder=encoder, encoder_width=encoder_width, encoder_layers=encoder_layers
        )
        rank = self.options["rank"] = _Options.parse({"rank": rank}).rank
        self.global_head = self.head(model.global_dim)
        self.local_head = self.head(model.local_dim)
        self.global_spread = Spread(self.encoder.width, model.global_dim, rank)
        self.local_spread = Spread(self.encoder.width, model.local_dim, rank)
        self.to(model.device)

    def forward(self, batch: Batch) -> None:
        """q(z_t | x) prod_i q(z_i | x_i)"""
        sentences, document = self.encoder(batch)
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", self.global_spread(document, *self.global_head(document)))
            each = self.local_spread(sentences, *self.local_head(sentences))
            pyro.sample("z", Padded(each, batch.sentence_mask))


class Spread(nn.Module):
    """N(loc, S (I + F F') S), with S = diag(scale), and F linear in the features."""

    def __init__(self, features: int, dim: int, rank: int) -> None:
        super().__init__()
        self.factor = nn.Linear(features, dim * min(rank, dim))
        # Small, but not zero, where F's gradient vanishes.
        nn.init.zeros_(self.factor.weight)
        nn.init.normal_(self.factor.bias, std=0.1 / dim**0.5)

    def forward(self, features: Tensor, loc: Tensor, scale: Tensor) -> Distribution:
        # At full size, one step of Adam on all of its weights would swamp the diagonal.
        factor = self.factor(features / features.shape[-1]).unflatten(-1, (loc.shape[-1], -1))
        return LowRankMultivariateNormal(loc, scale[..., None] * factor, scale**2)
