"""Where a distribution really has its mass, which is not always what its `support` says."""

import math
from collections.abc import Iterable, Iterator

import torch
from pyro.distributions import Delta, MaskedDistribution, SineBivariateVonMises, SineSkewed
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    ComposeTransform,
    Distribution,
    Independent,
    IndependentTransform,
    LogNormal,
    MixtureSameFamily,
    Transform,
    TransformedDistribution,
    VonMises,
    constraints,
)
from torch.distributions.constraints import Constraint

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.masked import innermost
from ppl_models.distributions.padded import Padded

REAL = "all real numbers"
POINT = "a single point"


def support_of(distribution: Distribution, value: Tensor) -> str:
    """In words that are equal for equal supports. `value` is a draw from it."""
    if isinstance(distribution, MarkovChain):
        distribution = distribution.conditionals(value)
    if isinstance(distribution, Padded):
        return support_of(distribution.base, value)
    if isinstance(distribution, Independent | MaskedDistribution):
        return support_of(distribution.base_dist, value)
    return POINT if isinstance(distribution, Delta) else _words(true_support(distribution))


def declares_its_support(distribution: Distribution) -> bool:
    """Whether its `support` can be trusted. That of a chain or a `Padded` is always real."""
    return not isinstance(innermost(distribution), MarkovChain | Padded | Delta)


def true_support(distribution: Distribution) -> Constraint:
    """That of one element. Transforms are followed for as long as they are understood."""
    base, transforms = unwrapped(innermost(distribution))
    if isinstance(base, MixtureSameFamily):
        reached = true_support(base.component_distribution)
    elif isinstance(base, VonMises | SineBivariateVonMises | SineSkewed):
        # These claim all real numbers, but their density repeats, and each turn has a mass of 1.
        reached = constraints.interval(-math.pi, math.pi)
    else:
        reached = _innermost(base.support)
    for transform in transforms:
        if _is_real(reached) or not _is_real(transform.domain):
            reached = _innermost(transform.codomain)
        elif isinstance(transform, AffineTransform) and _has_ends(reached):
            moved = (_first(transform.loc + transform.scale * end) for end in _ends(reached))
            reached = constraints.interval(*sorted(moved))
        else:
            break
    return reached


def unwrapped(distribution: Distribution) -> tuple[Distribution, list[Transform]]:
    """The distribution that this one is a transform of, and the transforms in their order."""
    if isinstance(distribution, Independent):
        return unwrapped(distribution.base_dist)
    if not isinstance(distribution, TransformedDistribution):
        return distribution, []
    # A family such as the Gumbel has a support of its own, which its base may only approximate.
    kind = type(distribution)
    is_plain = kind.support is TransformedDistribution.support or issubclass(kind, LogNormal)
    if not (is_plain and kind.log_prob is TransformedDistribution.log_prob):
        return distribution, []
    base, transforms = unwrapped(distribution.base_dist)
    return base, [*transforms, *_simple_parts(distribution.transforms)]


def log_prob_within(distribution: Distribution, value: Tensor) -> Tensor:
    """Its `log_prob`, with -inf where a transformed distribution cannot reach the value.

    torch checks that only when it validates. Below a Pareto's scale it gives a very high density.
    """
    log_prob, (base, transforms) = distribution.log_prob(value), unwrapped(distribution)
    is_transformed = bool(transforms) or isinstance(base, TransformedDistribution)
    if not is_transformed or base.support is None or _is_real(base.support):
        return log_prob
    inside = base.support.check(ComposeTransform(transforms).inv(value))
    for _ in range(len(distribution.event_shape) - base.support.event_dim):
        inside = inside.all(-1)
    return log_prob.where(inside, -math.inf)


def _simple_parts(transforms: Iterable[Transform]) -> Iterator[Transform]:
    for transform in transforms:
        if isinstance(transform, ComposeTransform):
            yield from _simple_parts(transform.parts)
        elif isinstance(transform, IndependentTransform):
            yield from _simple_parts([transform.base_transform])
        else:
            yield transform


def _words(constraint: Constraint) -> str:
    constraint = _innermost(constraint)
    if _is_real(constraint):
        return REAL
    if not _has_ends(constraint):
        return repr(constraint)
    low, high = _ends(constraint)  # whether an end is included changes no density
    return f"the {'integers' if constraint.is_discrete else 'numbers'} from {low:g} to {high:g}"


def _is_real(constraint: Constraint | None) -> bool:
    return isinstance(_innermost(constraint), type(constraints.real))


def _has_ends(constraint: Constraint) -> bool:
    return hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")


def _ends(constraint: Constraint) -> tuple[float, float]:
    """Those of its first element."""
    low = getattr(constraint, "lower_bound", -math.inf)
    return _first(low), _first(getattr(constraint, "upper_bound", math.inf))


def _innermost(constraint: Constraint | None) -> Constraint:
    if constraint is None:  # a distribution need not state its support
        return constraints.real
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def _first(values: Tensor | float) -> float:
    return float(torch.as_tensor(values).detach().flatten()[0])
