"""Recognise what a distribution allows: scoring by sentence, and a closed-form KL."""

from typing import Any, Protocol, TypeGuard, runtime_checkable

import pyro.distributions
import torch
from pyro.distributions.util import sum_rightmost
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, kl_divergence
from torch.distributions.kl import _KL_REGISTRY

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.hidden_markov import HiddenMarkovChain
from ppl_models.distributions.masked import innermost
from ppl_models.distributions.padded import Padded


@runtime_checkable
class PlannedLikelihood(Protocol):
    """A likelihood that is costly to score, and that depends on the latents through `plans` alone.

    `plans` is [..., documents, sentences, width], or None if there are no latents. An objective
    that weighs particles unequally sets `evenly_weighted` to False, which only saves work.
    """

    plans: Tensor | None
    sentence_mask: Tensor  # [documents, sentences]
    evenly_weighted: bool

    @property
    def takes_one_pass(self) -> bool:
        """Whether many particles cost little more than one."""

    def sentence_log_prob(self, value: Tensor, i: int, caches: dict[int, Any]) -> Tensor: ...


def conditioned(distribution: Distribution, value: Tensor) -> Distribution:
    """A chain as independent sentences, each given those before it in `value`. Others stay."""
    if type(distribution) is MarkovChain or type(distribution) is HiddenMarkovChain:
        return distribution.conditionals(value)
    return distribution


def by_sentence(distribution: Distribution, value: Tensor) -> Distribution | None:
    """Each sentence's distribution, given those before it in `value`; None if it has no such form.

    Its batch shape ends in [sentences], and its event shape is [dim]. It knows nothing of padding.
    """
    distribution = conditioned(distribution, value)
    if type(distribution) is Padded:
        return distribution.base
    if isinstance(distribution, Independent) and len(distribution.event_shape) == 2:
        base = distribution.base_dist
        if len(base.event_shape) == 2:
            return by_sentence(base, value)
        return base if base.event_shape else Independent(base, 1)
    return None


def as_normal(distribution: Distribution, value: Tensor) -> Normal | None:
    """A Normal for each element of a site, a chain's given `value`; None if it is no such thing."""
    distribution = conditioned(distribution, value)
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


def closed_form_kl(q: Distribution, p: Distribution, value: Tensor) -> Tensor | None:
    """KL(q || p) by whatever has been registered with torch's `register_kl`, or else None.

    For chains it is the sum of each step's KL, given the earlier steps in `value`, a draw from q.
    """
    if (kl := _registered_kl(q, p)) is not None:
        return kl
    q, p = conditioned(q, value), conditioned(p, value)
    if type(q) is Padded and type(p) is Padded and q.sentence_mask is p.sentence_mask:
        each = _registered_kl(q.base, p.base)
        return None if each is None else torch.where(q.sentence_mask, each, 0).sum(-1)
    q_normal, p_normal = as_normal(q, value), as_normal(p, value)
    if q_normal is None or p_normal is None:
        return None
    return sum_rightmost(kl_divergence(q_normal, p_normal), len(q.event_shape))


def _registered_kl(q: Distribution, p: Distribution) -> Tensor | None:
    if not _may_use_registry(q, p):
        return None
    try:
        return kl_divergence(q, p)
    except NotImplementedError:
        return None


def _may_use_registry(q: Distribution, p: Distribution) -> bool:
    """torch would give a subclass its parent's KL, even if the subclass has another density."""
    q, p = innermost(q), innermost(p)
    authors = [_author_of_density(each) for each in (q, p)]
    return authors == [object, object] or any(
        isinstance(q, one) and isinstance(p, other) and all(map(issubclass, (one, other), authors))
        for one, other in _KL_REGISTRY
    )


def _author_of_density(distribution: Distribution) -> type:
    """The class that defines its log_prob, or `object` if that is one of torch's or Pyro's."""
    author = next(each for each in type(distribution).__mro__ if "log_prob" in vars(each))
    return object if author.__module__.startswith(("torch.", "pyro.")) else author
