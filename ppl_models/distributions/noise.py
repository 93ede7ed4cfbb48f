"""A latent as a function of standard normal noise, where its distribution has such a form."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import AffineTransform, Distribution, Independent, Transform, constraints

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.forms import as_normal
from ppl_models.distributions.hidden_markov import HiddenMarkovChain


def from_noise(distribution: Distribution, like: Tensor) -> Transform | None:
    """What turns standard normal noise into a draw, for a diagonal Normal or a chain of them.

    `like` is any tensor of a draw's shape. For other distributions the result is None.
    """
    if type(distribution) is MarkovChain:
        return _ChainFromNoise(distribution)
    base = distribution
    while isinstance(base, Independent):
        base = base.base_dist
    if isinstance(base, MarkovChain | HiddenMarkovChain):
        return None
    if (normal := as_normal(distribution, like)) is None:
        return None
    return AffineTransform(normal.loc, normal.scale, len(distribution.event_shape))


def has_noise_form(distribution: Distribution, value: Tensor) -> bool:
    return as_normal(distribution, value) is not None and bool(from_noise(distribution, value))


class _ChainFromNoise(Transform):
    """z_i = loc(z_{i-1}) + scale(z_{i-1}) noise_i. Padding is its noise."""

    domain = codomain = constraints.independent(constraints.real, 2)
    bijective = True

    def __init__(self, chain: MarkovChain) -> None:
        super().__init__()
        self.chain = chain

    def _call(self, noise: Tensor) -> Tensor:
        chain = self.chain
        contexts = chain.context.expand(*noise.shape[:-1], -1)
        z = [chain.start.expand(*noise.shape[:-2], -1)]
        for context, each in zip(contexts.unbind(-2), noise.unbind(-2), strict=True):
            step: Any = as_normal(chain.step(z[-1], context), each)
            z.append(torch.addcmul(step.loc, step.scale, each))
        return torch.where(chain.sentence_mask[..., None], torch.stack(z[1:], -2), noise)

    def _inverse(self, z: Tensor) -> Tensor:
        steps: Any = as_normal(self.chain, z)
        return (z - steps.loc) / steps.scale

    def log_abs_det_jacobian(self, noise: Tensor, z: Tensor) -> Tensor:
        steps: Any = as_normal(self.chain, z)
        return steps.scale.log().sum((-1, -2))
