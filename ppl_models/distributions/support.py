"""Where a distribution really has its mass, whatever its wrappers declare."""

from pyro.distributions import Delta, MaskedDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution, Independent, TransformedDistribution

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.padded import Padded

REAL = "all real numbers"
POINT = "a single point"


def support_of(distribution: Distribution, value: Tensor) -> str:
    """In words, which are equal for equal supports. `value` is a draw from it."""
    if isinstance(distribution, MarkovChain):
        distribution = distribution.conditionals(value)
    if isinstance(distribution, Padded):
        return support_of(distribution.base, value)
    if isinstance(distribution, Independent | MaskedDistribution):
        return support_of(distribution.base_dist, value)
    if isinstance(distribution, Delta):
        return POINT
    if isinstance(distribution, TransformedDistribution):
        # It declares its last transform's codomain, also if the transforms get only part of theirs.
        reached = support_of(distribution.base_dist, value)
        for transform in distribution.transforms:
            if reached != REAL and _words(transform.domain) == REAL:
                declares = type(distribution).support is not TransformedDistribution.support
                return _words(distribution.support) if declares else reached
            reached = _words(transform.codomain)
    return _words(distribution.support)


def _words(constraint: object) -> str:
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return REAL if isinstance(constraint, type(constraints.real)) else repr(constraint)
