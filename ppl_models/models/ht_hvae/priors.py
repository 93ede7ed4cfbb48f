"""The priors. Each is a module that returns a distribution, and each can be replaced."""

import torch
from pyro.distributions import Categorical, MixtureSameFamily, Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.errors import InputError
from ppl_models.text.batch import Batch
from ppl_models.text.encoders.bag import Bag
from ppl_models.text.encoders.words import ScratchWords
from ppl_models.text.layers import GaussianHead


class StandardPrior(nn.Module):
    """p(z_t) = N(0, I)"""

    loc: Tensor

    def __init__(self, global_dim: int) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(global_dim), persistent=False)

    def forward(self, batch: object) -> Distribution:
        return Normal(self.loc, torch.ones_like(self.loc)).to_event(1)


class MixturePrior(nn.Module):
    """p(z_t) = sum_c N(z_t | loc_c, diag(scale_c)^2) / clusters

    The weights are equal. If they were learned, a cluster that fell behind early would die.

    Args:
        global_dim: The dimensions of z_t.
        clusters: The number of Gaussians.

    Examples:
        >>> mixed = ppl.HTHVAE("distilbert/distilgpt2", global_prior=ppl.MixturePrior(64, 8))
    """

    def __init__(self, global_dim: int, clusters: int) -> None:
        super().__init__()
        if global_dim < 1 or clusters < 2:
            raise InputError("A mixture prior has 1 dimension or more, and 2 clusters or more.")
        self.loc = nn.Parameter(torch.randn(clusters, global_dim) / global_dim**0.5)
        self.log_scale = nn.Parameter(torch.zeros(clusters, global_dim))

    def forward(self, batch: object) -> Distribution:
        equal = Categorical(logits=self.loc.new_zeros(len(self.loc)))
        return MixtureSameFamily(equal, Normal(self.loc, self.log_scale.exp()).to_event(1))


class TitlePrior(nn.Module):
    """p(z_t | title), section 5.5. The model owns this encoder, to generate with no guide."""

    def __init__(self, global_dim: int, encoder: Bag | ScratchWords) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = GaussianHead(encoder.width, global_dim, shortcut=isinstance(encoder, Bag))

    def forward(self, batch: Batch) -> Distribution:
        code = self.encoder.encode([encoding.title for encoding in batch.encodings])
        return Normal(*self.head(code)).to_event(1)


class MarkovTransition(nn.Module):
    """p(z_i | z_{i-1}, z_t), eq. 18"""

    def __init__(self, global_dim: int, local_dim: int) -> None:
        super().__init__()
        self.head = GaussianHead(local_dim + global_dim, local_dim)

    def forward(self, z_previous: Tensor, z_t: Tensor) -> Distribution:
        return Normal(*self.head(torch.cat([z_previous, z_t], -1))).to_event(1)


class IndependentTransition(nn.Module):
    """p(z_i | z_t), eq. 13"""

    def __init__(self, global_dim: int, local_dim: int) -> None:
        super().__init__()
        self.head = GaussianHead(global_dim, local_dim)

    def forward(self, z_previous: Tensor, z_t: Tensor) -> Distribution:
        return Normal(*self.head(z_t)).to_event(1)
