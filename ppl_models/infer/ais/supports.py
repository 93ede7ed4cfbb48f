"""From the real numbers onto a latent's support, as near to its edges as floats can go.

A sparse latent has much of its mass very near an edge: half of a Gamma(0.001) lies below 1e-300.
Its logarithm then has one tail that is a thousand times as long as the other. `Stretch` evens the
two out, and `reach` says from where on the latent's value can no longer be computed.
"""

import math

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    StickBreakingTransform,
    Transform,
    biject_to,
    constraints,
)
from torch.nn.functional import logsigmoid

from ppl_models.distributions.support import true_support

# The error that rounding may cause in a latent's numbers: where a density is taken, and in a draw.
IN_A_DENSITY, IN_A_DRAW = 1e-4, 0.5
_KNEE = 3.0  # `Stretch` is nearly the identity up to here
_FARTHEST = 280.0  # in float64 the exponential of this can still be squared
_PROBES = 48


def onto_support(distribution: Distribution) -> Transform:
    """A bijection from the real numbers. It raises NotImplementedError if there is none."""
    support = true_support(distribution)
    return _StickBreaking() if support is constraints.simplex else biject_to(support)


def reach(transform: Transform, like: Tensor, tolerance: float) -> tuple[float, float]:
    """The lowest and the highest input that the inverse still recovers from the output.

    `like` has the shape and the precision of an input.
    """
    most = min(_FARTHEST, 0.9 * math.log(torch.finfo(like.dtype).max))
    sizes = [most ** (at / _PROBES) for at in range(_PROBES + 1)]

    def farthest(sign: int) -> float:
        probes = torch.stack([torch.full_like(like, sign * size) for size in sizes])
        errors = (transform.inv(transform(probes)) - probes).abs()
        # On a simplex each input scales all later shares, so only the first stands alone.
        errors = errors[..., 0] if transform.domain.event_dim else errors
        is_recovered = (errors < tolerance).reshape(len(sizes), -1).all(1)
        return sign * sizes[max(0, int(is_recovered.int().cumprod(0).sum()) - 1)]

    return farthest(-1), farthest(1)


class Held(Transform):
    """The identity between two ends. It holds a draw off an edge, as torch's own samplers do."""

    domain = codomain = constraints.real
    bijective = True

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def _call(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)

    _inverse = _call

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


class Stretch(Transform):
    """u = k sinh(x / k), which is linear near 0 and exponential beyond the knee k."""

    domain = codomain = constraints.real
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return _KNEE * (x / _KNEE).sinh()

    def _inverse(self, u: Tensor) -> Tensor:
        return _KNEE * (u / _KNEE).asinh()

    def log_abs_det_jacobian(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.logaddexp(x / _KNEE, -x / _KNEE) - math.log(2)  # log cosh


class _StickBreaking(StickBreakingTransform):
    """torch's inverse takes what is left of the stick as 1 less a sum, which loses small shares."""

    def _call(self, x: Tensor) -> Tensor:
        return super()._call(x).clamp(min=torch.finfo(x.dtype).tiny)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return y[..., :-1].log() - left.log() + _later_shares(left).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # It is the product of all shares. They are taken from x, since y may have underflowed.
        logits = x - (later := _later_shares(x)).log()
        return (logsigmoid(logits) + later * logsigmoid(-logits)).sum(-1)


def _later_shares(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device)
