"""Hamiltonian Monte Carlo on a path of densities, with a kernel that is shaped to their draws."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_models.infer.ais.gaussian import trust_in
from ppl_models.infer.traces import as_float64

_LEAPFROGS = 3
QUARTER_TURN = math.pi / 2 / _LEAPFROGS  # with steps of this size, a Gaussian's draw is new


class State(NamedTuple):
    """Chains at u, [chains, documents, size], where a path starts from about a standard normal.

    The log-density at the inverse temperature beta is start + beta ratio.
    """

    u: Tensor
    start: Tensor
    ratio: Tensor
    start_gradient: Tensor
    ratio_gradient: Tensor

    def log_density(self, beta: Tensor) -> Tensor:
        return self.start + weighed(self.ratio, beta)

    def gradient(self, beta: Tensor) -> Tensor:
        return self.start_gradient + beta[:, None] * self.ratio_gradient

    def take(self, chains: Tensor) -> "State":
        """`chains` is [count, documents]."""
        documents = torch.arange(chains.shape[1], device=chains.device)
        return State(*(each[chains, documents] for each in self))


Path = Callable[[Tensor], State]  # gives the state at any u


def weighed(ratio: Tensor, beta: Tensor) -> Tensor:
    """beta ratio. With a beta of 0 it is 0, even where `ratio` is -inf."""
    return torch.where(beta > 0, beta * ratio, 0)


class Shape(NamedTuple):
    """Of a density. The two kinds of scale are the same for a Gaussian, and differ for two modes.

    The scales are [documents, rank + size]: along each axis, and then in all other directions.
    """

    centre: Tensor  # [documents, size]
    axes: Tensor  # [documents, size, rank], orthonormal
    widths: Tensor  # the inverse root of the mean curvature
    spreads: Tensor  # the standard deviation

    @classmethod
    def of(cls, state: State, beta: Tensor) -> "Shape":
        """From draws of the density. The fewer they are, the more it is like a standard normal."""
        u, gradient = as_float64(state.u), as_float64(state.gradient(beta))
        count, _, size = u.shape
        trust, rank = trust_in(count, size), min(size, count // 2)  # later axes are mostly noise
        # The covariance of the gradients is the mean curvature. A standard normal's gradient is -u.
        rows = gradient + (1 - trust) * u
        rows = (rows - rows.median(0).values).transpose(0, 1)
        # A few draws on a steep wall would hide the others.
        norms = rows.norm(dim=-1, keepdim=True)
        rows = rows * (3 * norms.quantile(0.75, 1, keepdim=True) / norms).clamp(max=1)
        _, roots, axes = torch.linalg.svd(rows.nan_to_num(0, 0, 0), full_matrices=False)
        axes = axes[:, :rank].mT
        widths = (roots[:, :rank].square() / count + 1 - trust).rsqrt()
        spreads = (trust * (u.transpose(0, 1) @ axes).var(1) + 1 - trust).sqrt()
        widths = torch.cat([widths, widths[:, -1:].expand(-1, size)], 1)
        spreads = torch.cat([spreads, torch.ones_like(u[0])], 1).maximum(widths)
        return cls(*(each.to(state.u) for each in (trust * u.mean(0), axes, widths, spreads)))

    def split(self, vectors: Tensor) -> Tensor:
        """[chains, documents, size] -> [chains, documents, rank + size], of the same length."""
        rows = vectors.transpose(0, 1)
        along = rows @ self.axes
        return torch.cat([along, rows - along @ self.axes.mT], -1).transpose(0, 1)

    def join(self, parts: Tensor) -> Tensor:
        along, rest = parts.transpose(0, 1).tensor_split([self.axes.shape[-1]], -1)
        return (along @ self.axes.mT + rest).transpose(0, 1)


class Kernel(NamedTuple):
    shape: Shape
    step: Tensor  # [documents, 1], in the shape's widths


def move(path: Path, old: State, beta: Tensor, kernel: Kernel) -> tuple[State, Tensor]:
    """One step of HMC at beta, [documents], and each chain's chance of acceptance.

    The motion under a Gaussian with the shape's spreads is a rotation, which is exact however long
    the step. What the density has beyond that Gaussian acts by kicks (Shahbaba et al., 2014).
    """
    shape, beta = kernel.shape, beta.to(old.u)
    # Steps of many sizes, so that no orbit repeats and a chain in a narrow place can still move.
    step = kernel.step * torch.rand_like(old.u[..., :1]).sqrt()
    angle = step * shape.widths / shape.spreads
    cos, sin = angle.cos(), angle.sin()

    def kick(state: State, position: Tensor) -> Tensor:
        return angle / 2 * (shape.spreads * shape.split(state.gradient(beta)) + position)

    position = shape.split(old.u - shape.centre) / shape.spreads
    momentum = shape.split(torch.randn_like(old.u))
    before = old.log_density(beta) - momentum.square().sum(-1) / 2
    push = kick(old, position)
    for _ in range(_LEAPFROGS):
        momentum = momentum + push
        position, momentum = cos * position + sin * momentum, cos * momentum - sin * position
        new = path(shape.centre + shape.join(shape.spreads * position))
        push = kick(new, position)
        momentum = momentum + push
    gain = new.log_density(beta) - momentum.square().sum(-1) / 2 - before
    acceptance = gain.clamp(max=0).exp().nan_to_num(0)
    taken = torch.rand_like(acceptance) < acceptance
    pairs = zip(new, old, strict=True)
    chosen = (torch.where(taken[..., None] if a.dim() > 2 else taken, a, b) for a, b in pairs)
    return State(*chosen), acceptance
