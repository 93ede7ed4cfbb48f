"""Annealed importance sampling (Neal, 2001) with Hamiltonian Monte Carlo, forwards and backwards.

Chains start from a fitted Gaussian and end at the posterior of the model's stand-in, or else of the
model. One pass of the model itself then corrects each weight, so the mean weight is unbiased in
p(x) whatever the fit's and the stand-in's errors. All that adapts is learned from other draws.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from ppl_models.infer.ais.coordinates import Coordinates, standard_log_prob
from ppl_models.infer.ais.gaussian import fit_gaussian, plain_weights
from ppl_models.infer.importance import chunk_for, log_mean
from ppl_models.infer.mode import frozen, without_registering
from ppl_models.infer.traces import Guide, Program, as_float64

START_DRAWS = 64
_PILOTS = 4  # chains that set the step size, and whose weights are not used
_LEAPFROGS = 3
_LONGEST_STEP = math.pi / 2 / _LEAPFROGS  # a quarter turn, after which a Gaussian's draw is new
_ACCEPTANCE = 0.7
_VARIANCE = 0.3  # of the log-weights, were each move perfect. It sets the number of temperatures
_MOST_TEMPERATURES, _LEAST_FROM_PRIOR = 200, 32
_FROM_PRIOR = 4  # one chain in this many starts as widely as the prior, if there are enough
_ENOUGH_DIRECT, _ENOUGH_ON_A_STAND_IN = 8, 32
_UNEVEN = 2.0  # nats from the median weight to the mean, beyond which an estimate is loose


class Chains(NamedTuple):
    """The weights are in float64, on the CPU. The first `wide` chains started from the prior."""

    x: Tensor  # [chains, documents, size], where they ended
    log_weights: Tensor  # [chains, documents]
    observed: dict[str, Tensor]  # each observed site beside a text, like `log_weights`
    wide: int

    @property
    def se(self) -> Tensor:
        """Of the log of the mean weight, by the delta method. Each kind of start is a stratum."""
        shares = self.log_weights.softmax(0)
        strata = [each for each in shares.tensor_split([self.wide]) if len(each)]
        if len(shares) == 1:
            return torch.full_like(shares[0], math.nan)
        return torch.stack([len(each) * each.var(0) for each in strata]).sum(0).sqrt()

    @property
    def loose(self) -> Tensor:
        """Whether the estimate rests on a lucky chain, so that `se` understates its error."""
        typical = self.log_weights[self.wide :].quantile(0.5, 0)
        return ~(log_mean(self.log_weights) - typical < _UNEVEN) | (len(self.log_weights) == 1)


class _State(NamedTuple):
    """At the Gaussian's noise u. The log-densities are those of x, less log N(u; 0, I)."""

    u: Tensor
    start: Tensor
    end: Tensor
    start_gradient: Tensor
    end_gradient: Tensor

    def log_density(self, beta: float) -> Tensor:
        return standard_log_prob(self.u) + (1 - beta) * self.start + beta * self.end

    def force(self, beta: float) -> Tensor:
        return (1 - beta) * self.start_gradient + beta * self.end_gradient


@contextmanager
def searching(model: Program) -> Iterator[None]:
    """Gradients are for the latents alone, and a move that leads to NaN is simply rejected."""
    with torch.no_grad(), frozen(model), without_registering(model), pyro.validation_enabled(False):
        yield


class Annealer:
    """For one batch, inside `searching`. The guide only says where the search for a start begins.

    With `temperatures=None`, their number follows from how far the start is from the posterior.
    """

    def __init__(
        self,
        model: Program,
        guide: Guide,
        batch: Any,
        chains: int,
        temperatures: int | None,
        vectorized: bool,
    ) -> None:
        self.coordinates = coordinates = Coordinates(model, batch, vectorized)
        self.chains, self.chunk = chains, chunk_for(model, batch)
        start = coordinates.draws_of(guide, START_DRAWS, vectorized)
        fitted = fit_gaussian(coordinates, start, self.chunk)
        self.gaussian, self.program = fitted
        self.log_volume = self.gaussian.log_volume
        is_direct = self.program is model
        self.cheap_chunk = self.chunk if is_direct else None
        # A Gaussian covers one mode, and a stand-in may miss some of the posterior. So if there
        # are chains to spare, some look more widely.
        has_spare = chains >= (_ENOUGH_DIRECT if is_direct else _ENOUGH_ON_A_STAND_IN)
        self.wide = chains // _FROM_PRIOR * has_spare
        if self.wide:
            prior = coordinates.draws_from_prior(START_DRAWS)
            self.prior_mean, self.prior_scale = prior.mean(0), prior.std(0).clamp(min=1e-6)
        log_weights = plain_weights(coordinates, fitted, self.cheap_chunk)
        # On a stand-in they stay wide: the chains end at its density plus a floor of their start's.
        self.log_floor = None
        if self.wide and not is_direct:
            self.log_floor = log_weights.nan_to_num(-math.inf).median(0).values.to(self.log_volume)
        climbs = bool(self.wide) and is_direct
        if temperatures is None:
            # The variance is from the quartiles, since a few draws with no weight do little harm.
            spread = (log_weights.quantile(0.75, 0) - log_weights.quantile(0.25, 0)) / 1.349
            needed = float(spread.square().nan_to_num(math.inf).max()) / _VARIANCE
            least = _LEAST_FROM_PRIOR if climbs else 1
            temperatures = max(math.ceil(min(needed, _MOST_TEMPERATURES)), least)
        # Chains from the prior meet their steepest climb first.
        self.betas = [(t / temperatures) ** (2 if climbs else 1) for t in range(temperatures + 1)]
        self.step_sizes: list[Tensor] = []  # for each temperature, [documents, 1]

    def forward(self) -> Chains:
        u = self.gaussian.noise(self.chains + _PILOTS)
        if self.wide:
            u[: self.wide] = self.gaussian.whiten(
                self.prior_mean + self.prior_scale * u[: self.wide]
            )
        state, log_weights = self._state(u), as_float64(torch.zeros_like(u[..., 0]))
        self.step_sizes, size = [], torch.full_like(u[0, :, :1], _LONGEST_STEP / 2)
        for before, beta in pairwise(self.betas):
            log_weights += (beta - before) * as_float64(state.end - state.start)
            self.step_sizes.append(size)
            state, acceptance = self._move(state, beta, size)
            excess = acceptance[self.chains :].mean(0)[:, None] - _ACCEPTANCE
            size = (size * excess.exp()).clamp(max=_LONGEST_STEP)
        state = _State(*(each[: self.chains] for each in state))
        correction, observed = self._correction(state)
        log_weights = (log_weights[: self.chains] + correction).nan_to_num(
            -math.inf, neginf=-math.inf
        )
        return Chains(self.gaussian.colour(state.u), log_weights, observed, self.wide)

    def upper_bound(self, found: Chains, latents: Mapping[str, Tensor]) -> Tensor:
        """[documents]: above log p(x) in expectation, if `latents` are a draw from the posterior.

        One chain runs backwards from them, with the moves of `forward`, and takes the place of a
        chain in `found` (Grosse et al., 2015; Brekelmans et al., 2022).
        """
        state = self._state(self.gaussian.whiten(self.coordinates.of(latents)[None]))
        log_weight, _ = self._correction(state)
        for (before, beta), size in reversed(
            [*zip(pairwise(self.betas), self.step_sizes, strict=True)]
        ):
            state, _ = self._move(state, beta, size)
            log_weight += (beta - before) * as_float64(state.end - state.start)
        # Which chain it replaces is as likely as that chain was to start where this one ended.
        is_narrow = as_float64((1 - self.wide / self.chains) * (-state.start[0]).exp()).clamp(max=1)
        slots = torch.eye(self.chains, dtype=torch.bool, device="cpu")[..., None]
        bounds = log_mean(torch.where(slots, log_weight, found.log_weights[:, None]))
        wide, narrow = bounds.tensor_split([self.wide])
        return torch.lerp(wide.mean(0), narrow.mean(0), is_narrow) if self.wide else narrow.mean(0)

    def _state(self, u: Tensor) -> _State:
        x, standard = self.gaussian.colour(u), standard_log_prob(u)
        log_p, gradient = self.coordinates.with_gradient(self.program, x, self.cheap_chunk)
        end, end_gradient = (
            log_p + self.log_volume - standard,
            self.gaussian.pull_back(gradient) + u,
        )
        if not self.wide:
            return _State(u, torch.zeros_like(end), end, torch.zeros_like(u), end_gradient)
        # The start is a mixture of the Gaussian and one with the prior's moments.
        share, noise = self.wide / self.chains, (x - self.prior_mean) / self.prior_scale
        log_wide = standard_log_prob(noise) - self.prior_scale.log().sum(-1) + self.log_volume
        odds = log_wide - standard + math.log(share / (1 - share))
        start = math.log(1 - share) + torch.logaddexp(odds, torch.zeros_like(odds))
        gradient = u - self.gaussian.pull_back(noise / self.prior_scale)
        if self.log_floor is not None:
            floor = self.log_floor + odds
            end_gradient = torch.lerp(end_gradient, gradient, (floor - end).sigmoid()[..., None])
            end = torch.logaddexp(end, floor)
        return _State(u, start, end, odds.sigmoid()[..., None] * gradient, end_gradient)

    def _move(self, old: _State, beta: float, size: Tensor) -> tuple[_State, Tensor]:
        """One step of HMC, and its chance of acceptance. The Gaussian's part is a rotation."""
        step = size * (1 - torch.rand_like(old.u[..., :1]) / 2)  # so that no orbit repeats
        cos, sin, new, momentum = step.cos(), step.sin(), old, torch.randn_like(old.u)
        before = old.log_density(beta) + standard_log_prob(momentum)
        for _ in range(_LEAPFROGS):
            momentum = momentum + step / 2 * new.force(beta)
            new, momentum = self._state(cos * new.u + sin * momentum), cos * momentum - sin * new.u
            momentum = momentum + step / 2 * new.force(beta)
        gain = new.log_density(beta) + standard_log_prob(momentum) - before
        acceptance = gain.clamp(max=0).exp().nan_to_num(0)
        taken = torch.rand_like(acceptance) < acceptance
        pairs = zip(new, old, strict=True)
        chosen = (torch.where(taken[..., None] if a.dim() > 2 else taken, a, b) for a, b in pairs)
        return _State(*chosen), acceptance

    def _correction(self, state: _State) -> tuple[Tensor, dict[str, Tensor]]:
        """The model's log-density over the stand-in's, and the model's other observed sites."""
        x, coordinates = self.gaussian.colour(state.u), self.coordinates
        true, observed = coordinates.log_joint(coordinates.model, x, self.chunk)
        end = (
            as_float64(true) + as_float64(self.log_volume) - as_float64(standard_log_prob(state.u))
        )
        return end - as_float64(state.end), {k: as_float64(each) for k, each in observed.items()}
