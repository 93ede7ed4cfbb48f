"""Recognise the distributions whose KL has a closed form."""

from typing import TypeGuard

import pyro.distributions
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.padded import Padded


def as_normal(distribution: Distribution, value: Tensor) -> Normal | None:
    """A Normal for each element of a site, a chain's given `value`; None if it is no such thing."""
    if type(distribution) is MarkovChain:
        distribution = distribution.conditionals(value)
    if type(distribution) is Padded:
        if (base := as_normal(distribution.base, value)) is None:
            return None
        loc, scale = distribution.fill(base.loc, 0.0), distribution.fill(base.scale, 1.0)
        return Normal(loc, scale, validate_args=False)
    if isinstance(distribution, Independent):
        return as_normal(distribution.base_dist, value)
    return distribution if is_normal(distribution) else None


def is_normal(distribution: Distribution) -> TypeGuard[Normal]:
    """Not a subclass, which may have another density."""
    return type(distribution) in (Normal, pyro.distributions.Normal)
