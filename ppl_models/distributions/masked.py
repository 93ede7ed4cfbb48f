"""Look inside a distribution that `.mask()` has wrapped, before or after `.to_event()`."""

import copy
from collections.abc import Iterator

import torch
from pyro.distributions import Delta, Independent, MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution


def layers_of(distribution: Distribution) -> Iterator[Distribution]:
    """It, and each that `.mask()` or `.to_event()` has wrapped, from the outside in."""
    yield distribution
    if isinstance(distribution, torch.distributions.Independent | MaskedDistribution):
        yield from layers_of(distribution.base_dist)


def innermost(distribution: Distribution) -> Distribution:
    return [*layers_of(distribution)][-1]


def is_masked(distribution: Distribution) -> bool:
    return any(isinstance(each, MaskedDistribution) for each in layers_of(distribution))


def without_masks(distribution: Distribution) -> Distribution:
    if not is_masked(distribution):
        return distribution
    bare = innermost(distribution)
    return Independent(bare, len(distribution.event_shape) - len(bare.event_shape))


def own_mask(distribution: MaskedDistribution, device: torch.device) -> Tensor:
    """In its batch shape. Pyro keeps the mask private, so this lets it mask a log-density of 1."""
    zeros, probe = torch.zeros(distribution.batch_shape, device=device), copy.copy(distribution)
    probe.base_dist = Delta(zeros, log_density=1.0, validate_args=False)
    return probe.log_prob(zeros).expand_as(zeros) > 0
