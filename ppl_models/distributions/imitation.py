"""A distribution with a prior's support, shape and mask, from a network's `loc` and `scale`."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.hidden_markov import HiddenMarkovChain
from ppl_models.distributions.masked import innermost, own_mask
from ppl_models.distributions.padded import Padded
from ppl_models.distributions.support import true_support

_DISCRETE = {
    torch.distributions.OneHotCategorical: dist.OneHotCategoricalStraightThrough,
    torch.distributions.Categorical: dist.Categorical,
    torch.distributions.Bernoulli: dist.Bernoulli,
}


def element_of(prior: Distribution) -> Distribution:
    """One with the support of its elements, without padding, masks or `to_event`."""
    prior = innermost(prior)
    if isinstance(prior, MarkovChain):
        first = prior.context[..., 0, :]
        return element_of(prior.step(prior.start.expand(*first.shape[:-1], -1), first))
    if isinstance(prior, HiddenMarkovChain):
        return element_of(prior.emission)
    return element_of(prior.base) if isinstance(prior, Padded) else prior


def padding_mask(prior: Distribution) -> Tensor | None:
    """[documents, sentences], if it is standard normal where that is False."""
    prior = innermost(prior)
    pads = isinstance(prior, Padded | MarkovChain | HiddenMarkovChain)
    return prior.sentence_mask if pads else None  # type: ignore[attr-defined]


def to_support(prior: Distribution) -> Transform | None:
    """From the real numbers. It is None for a discrete prior that has logits.

    Raises:
        NotImplementedError: For any other support that no such map reaches.
    """
    if isinstance(element := element_of(prior), tuple(_DISCRETE)):
        return None
    support = true_support(element)
    if support is constraints.real:
        return torch.distributions.identity_transform
    return biject_to(support).with_cache()  # a draw near an edge has no precise inverse


def free_shape(prior: Distribution, transform: Transform | None) -> torch.Size:
    """That of the `loc` and `scale` of its imitation."""
    shape = prior.batch_shape + prior.event_shape
    if transform is not None:
        return torch.Size(transform.inverse_shape(shape))
    element = element_of(prior)
    is_an_index = isinstance(element, torch.distributions.Categorical)
    return shape + element.logits.shape[-1:] if is_an_index else shape  # type: ignore[attr-defined]


def imitation(
    prior: Distribution, transform: Transform | None, loc: Tensor, scale: Tensor
) -> Distribution:
    """A Normal under `transform`, which is `to_support(prior)`. With None, `loc` is logits."""
    shape = torch.broadcast_shapes(loc.shape, free_shape(prior, transform))
    loc, scale = loc.expand(shape), scale.expand(shape)
    if transform is None:
        element = element_of(prior)
        kind = next(new for old, new in _DISCRETE.items() if isinstance(element, old))
        return _wrapped_like(prior, kind(logits=loc), loc.device)
    normal = dist.Normal(loc, scale)
    if transform is torch.distributions.identity_transform:
        return _wrapped_like(prior, normal, loc.device)
    base = normal.to_event(transform.domain.event_dim)
    return _wrapped_like(prior, dist.TransformedDistribution(base, transform), loc.device)


def _wrapped_like(
    prior: Distribution, elements: dist.TorchDistribution, device: torch.device
) -> dist.TorchDistribution:
    if isinstance(prior, dist.MaskedDistribution):
        return _wrapped_like(prior.base_dist, elements, device).mask(own_mask(prior, device))
    if isinstance(prior, torch.distributions.Independent):
        elements = _wrapped_like(prior.base_dist, elements, device)
    elif (mask := padding_mask(prior)) is not None:
        return Padded(elements.to_event(1 - len(elements.event_shape)), mask)
    return elements.to_event(len(prior.event_shape) - len(elements.event_shape))
