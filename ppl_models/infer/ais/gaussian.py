"""A Gaussian near each document's posterior, by variational Gauss-Newton.

Each round sets the precision to the log-density's curvature at the Gaussian's own scale, and then
moves the mean up the ELBO. For a linear-Gaussian model that ends at the exact posterior.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import Effort
from ppl_models.infer.ais.runs import standard_log_prob
from ppl_models.infer.ais.stand_in import AdaptiveStandIn, Quadratic, has_stand_in
from ppl_models.infer.traces import Program, as_float64, run_sites

_MOST_AXES = 768  # beyond these dimensions, the covariance is the identity outside a subspace
_STEPS = 3  # for the mean in each round
_NODE = math.sqrt(3)  # of the Gauss-Hermite rule with three points, in standard deviations
_SETTLED = 0.5  # nats: a round that changes the Gaussian by less is the last
_MOST_STAND_INS = 3
_FAR = 40.0  # nats that the mean must move, for the search to go on with a new stand-in
_PAIRS, _ADAPTING_PAIRS = 16, 3  # of opposite draws: for the ELBO, and for a stand-in
_LEAST_CURVATURE = 0.1  # so that no round widens a direction more than about threefold


@dataclass(frozen=True, eq=False)
class Gaussian:
    """x = mean + u + basis (root - I) basis^T u, for a standard normal u.

    mean: [documents, size]; basis: [documents, size, axes], orthonormal; root: [.., axes, axes].
    """

    mean: Tensor
    basis: Tensor
    root: Tensor

    @property
    def axes(self) -> Tensor:
        """[axes, documents, size]: the moves of x for a unit step along each of the basis."""
        return (self.basis @ self.root).permute(2, 0, 1)

    @cached_property
    def inverse(self) -> Tensor:
        return as_float64(self.root).inverse().to(self.root)

    @cached_property
    def log_volume(self) -> Tensor:
        return as_float64(self.root).slogdet().logabsdet.to(self.mean)

    def colour(self, u: Tensor) -> Tensor:
        return self.mean + self._times(self.root, u)

    def whiten(self, x: Tensor) -> Tensor:
        return self._times(self.inverse, x - self.mean)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """From a gradient in x to that in u."""
        return self._times(self.root.mT, gradient)

    def log_prob(self, x: Tensor) -> Tensor:
        return standard_log_prob(self.whiten(x)) - self.log_volume

    def gradient(self, x: Tensor) -> Tensor:
        """Of `log_prob`."""
        return -self._times(self.inverse.mT, self.whiten(x))

    def noise(self, count: int) -> Tensor:
        """Draws of u, [count, documents, size]."""
        return torch.randn_like(self.mean.expand(count, -1, -1).contiguous())

    def opposite_draws(self, pairs: int) -> Tensor:
        return torch.cat([u := self.noise(pairs), -u])

    def covariance(self) -> Tensor:
        """[documents, size, size], in float64."""
        basis, axes = as_float64(self.basis), as_float64(self.basis) @ as_float64(self.root)
        return torch.eye(basis.shape[1], device="cpu") + axes @ axes.mT - basis @ basis.mT

    def kl_of(self, other: "Gaussian") -> Tensor:
        """KL(other || this), [documents], for one with the same basis."""
        ratio = torch.linalg.solve(as_float64(self.root), as_float64(other.root))
        apart = as_float64(self.whiten(other.mean[None])[0]).square().sum(-1)
        spread = ratio.square().sum((1, 2)) - ratio.shape[1]
        return (apart + spread) / 2 - ratio.slogdet().logabsdet

    def _times(self, matrix: Tensor, vectors: Tensor) -> Tensor:
        rows = vectors.transpose(0, 1)  # [documents, particles, size]
        inside = rows @ self.basis
        return (rows + (inside @ matrix.mT - inside) @ self.basis.mT).transpose(0, 1)


class Mixture(NamedTuple):
    shares: dict[Gaussian, float]

    def log_parts(self, x: Tensor) -> Tensor:
        """[Gaussians, particles, documents]: the terms whose sum is its density."""
        return torch.stack([q.log_prob(x) + math.log(share) for q, share in self.shares.items()])

    def with_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its log-density, and the gradient of that."""
        parts, gradients = self.log_parts(x), torch.stack([q.gradient(x) for q in self.shares])
        return parts.logsumexp(0), (parts.softmax(0)[..., None] * gradients).sum(0)


class Fitted(NamedTuple):
    gaussian: Gaussian
    program: Program  # the model's stand-in near that Gaussian, or else the model


def fit_gaussian(coordinates: Coordinates, start: Tensor, effort: Effort) -> Fitted:
    """`start` holds draws of x, such as a guide's."""
    model: Any = coordinates.model
    batch = coordinates.batch
    is_offered, program, gaussian = has_stand_in(model, batch), model, None
    near = start
    for _ in range(_MOST_STAND_INS):
        if is_offered:
            program = model.stand_in(batch, coordinates.latents(near))
        gaussian = gaussian or _first(coordinates, program, start)
        before = gaussian.mean
        for number in range(effort.rounds):
            if number and isinstance(program, AdaptiveStandIn):
                draws = gaussian.colour(gaussian.opposite_draws(_ADAPTING_PAIRS))
                program.adapt(batch, coordinates.latents(draws))
            old, gaussian = gaussian, _with_curvature(coordinates, program, gaussian)
            gaussian = _moved(coordinates, program, gaussian)
            if gaussian.kl_of(old).max() < _SETTLED:
                break
        if gaussian.whiten(before[None]).square().sum(-1).max() / 2 < _FAR:
            break
        near = gaussian.colour(gaussian.opposite_draws(_PAIRS))
    assert gaussian is not None
    return Fitted(gaussian, program)


def trust_in(draws: int, size: int) -> float:
    """From 0 to 1: the weight to give a covariance of this size, if it is that of so many draws."""
    return draws**2 / (draws**2 + size**2)


def _first(coordinates: Coordinates, program: Program, start: Tensor) -> Gaussian:
    mean, scale = start.mean(0), start.std(0).clamp(min=1e-6)
    if coordinates.size <= _MOST_AXES:
        return Gaussian(mean, torch.diag_embed(torch.ones_like(mean)), torch.diag_embed(scale))
    # Gradients that a standard normal lacks span the directions of which the data says most.
    x = mean + scale * torch.randn(_MOST_AXES, *mean.shape, dtype=mean.dtype, device=mean.device)
    informed = coordinates.with_gradient(program, x)[1] + x
    basis = torch.linalg.qr(as_float64(informed).permute(1, 2, 0)).Q.to(mean)
    return Gaussian(mean, basis, torch.diag_embed(torch.ones_like(basis[:, 0])))


def _with_curvature(coordinates: Coordinates, program: Program, gaussian: Gaussian) -> Gaussian:
    """Its mean under the Gaussian, by differences along each axis."""
    axes, sites = gaussian.axes, run_sites(program, coordinates.batch)
    both = torch.cat([axes, -axes])
    name = next((k for k, site in sites.items() if isinstance(site["fn"], Quadratic)), None)
    if name is not None and coordinates.has_standard_prior:
        curvature = gaussian.root.mT @ gaussian.root
    else:
        ends = gaussian.mean + _NODE * both
        log_p, gradient = coordinates.with_gradient(program, ends, [name] if name else [])
        up, down = gradient.where(log_p.isfinite()[..., None], math.nan).chunk(2)
        curvature = torch.einsum("and,bnd->nab", axes, down - up) / (2 * _NODE)
    if name is not None:  # J^T F J, with the Jacobian J of the likelihood's inputs
        ends = gaussian.mean + both
        read = coordinates.map(lambda run: {name: run.sites[name]["fn"].inputs}, program, ends)
        fisher = sites[name]["fn"].fisher
        jacobian = torch.sub(*read[name][..., : fisher.shape[-1]].chunk(2)) / 2
        pulled = torch.einsum("angp,ngpq->angq", jacobian, fisher)
        curvature = curvature + torch.einsum("angp,bngp->nab", jacobian, pulled)
    curvature = as_float64(curvature + curvature.mT) / 2
    # Where the density overflows, the Gaussian is too wide.
    narrower = torch.eye(len(axes), device="cpu") / _LEAST_CURVATURE
    is_finite = curvature.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
    values, vectors = torch.linalg.eigh(torch.where(is_finite, curvature, narrower))
    # In a dip between two modes the curvature is negative, and its size still gives a scale.
    scales = values.abs().clamp(min=_LEAST_CURVATURE).rsqrt()
    change = (vectors * scales[:, None]) @ vectors.mT
    return replace(gaussian, root=gaussian.root @ change.to(gaussian.root))


def _moved(coordinates: Coordinates, program: Program, gaussian: Gaussian) -> Gaussian:
    """Newton's steps on the ELBO at fixed draws. One that does not gain is taken back."""
    u = gaussian.opposite_draws(_PAIRS)

    def height_and_step(mean: Tensor) -> tuple[Tensor, Tensor]:
        log_p, gradient = coordinates.with_gradient(program, replace(gaussian, mean=mean).colour(u))
        step = gaussian.colour(gaussian.pull_back(gradient.mean(0, keepdim=True)))[0]
        return log_p.mean(0)[:, None], step - gaussian.mean

    mean = gaussian.mean
    height, step = height_and_step(mean)
    size = torch.ones_like(height)
    for _ in range(_STEPS):
        new_height, new_step = height_and_step(tried := mean + size * step)
        gains = new_height > height
        mean, step = torch.where(gains, tried, mean), torch.where(gains, new_step, step)
        height, size = torch.where(gains, new_height, height), torch.where(gains, size, size / 3)
    return replace(gaussian, mean=mean)
