"""Pilots go along a path first, to find its temperatures and a kernel for each.

They are a sequential Monte Carlo sampler (Del Moral et al., 2006), which resamples and adapts as it
goes. The chains that give the estimate follow with draws of their own, so adapting adds no bias.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_models.infer.ais.effort import Effort
from ppl_models.infer.ais.hamiltonian import QUARTER_TURN, Kernel, Path, Shape, State, move, weighed
from ppl_models.infer.importance import effective_size, log_mean, resampled
from ppl_models.infer.traces import as_float64

_KEPT = 0.7  # of the effective sample size, from one temperature to the next
_ACCEPTANCE = 0.75
_LONGEST_STEP = 1.5 * QUARTER_TURN  # the mean step is two thirds of it
_IMPERFECT = 2  # on hard models, the error is about twice what perfect moves would give
_BISECTIONS = 16
_LEAST_RISE = -700.0  # the logarithm of the smallest rise in beta


class Survey(NamedTuple):
    """What the pilots found. The numbers are for each document, in float64 on the CPU."""

    betas: Tensor  # [legs + 1, documents], from 0 to 1
    kernels: list[Kernel]  # for the end of each leg
    length: Tensor  # the sum, over the legs, of the standard deviation of the log-weights
    log_mass: Tensor  # the logarithm of the path's end over its start
    se: Tensor  # of `log_mass`, roughly
    end: State


def survey(path: Path, state: State, effort: Effort) -> Survey:
    """Take pilots to the path's end. `state` has them as draws of its start."""
    pilots, device = len(state.u), state.u.device
    betas = [as_float64(torch.zeros_like(state.ratio[0]))]
    kernels: list[Kernel] = []
    log_masses, variances = [], []
    while (betas[-1] < 1).any():
        ratio, left = as_float64(state.ratio), 1 - betas[-1]
        rise = left if len(betas) == effort.legs else _rise(ratio, left)
        betas.append(torch.where(rise == left, 1, betas[-1] + rise))
        log_weights = weighed(ratio, rise)
        log_masses.append(log_mean(log_weights))
        log_weights = log_weights.nan_to_num()  # if no pilot is alive, any will do
        variances.append((pilots / effective_size(log_weights)).log())
        state = state.take(resampled(log_weights, pilots).to(device))
        last = kernels[-1] if kernels else None
        state, kernel = mixed(path, state, betas[-1], effort.moves, last)
        kernels.append(kernel)
    variance = torch.stack(variances).clamp(min=0)
    se = _IMPERFECT * (variance.expm1().sum(0) / pilots).sqrt()
    log_mass = torch.stack(log_masses).sum(0)
    return Survey(torch.stack(betas), kernels, variance.sqrt().sum(0), log_mass, se, state)


def mixed(
    path: Path, state: State, beta: Tensor, moves: int, last: Kernel | None = None
) -> tuple[State, Kernel]:
    """Move the pilots at beta, with a kernel of their shape whose step adapts from the last's."""
    shape = Shape.of(state, beta.to(state.u))
    step = torch.full_like(state.u[0, :, :1], QUARTER_TURN) if last is None else last.step
    for _ in range(moves):
        state, acceptance = move(path, state, beta, Kernel(shape, step))
        excess = acceptance.mean(0)[:, None] - _ACCEPTANCE
        step = (step * (2 * excess).exp()).clamp(max=_LONGEST_STEP)
    return state, Kernel(shape, step)


def _rise(ratio: Tensor, left: Tensor) -> Tensor:
    """The largest rise in beta, up to `left`, that keeps enough of the pilots that are alive."""
    wanted = _KEPT * ratio.isfinite().sum(0)

    def is_gentle(rise: Tensor) -> Tensor:
        return effective_size(weighed(ratio, rise).nan_to_num()) >= wanted

    low, high = torch.full_like(left, _LEAST_RISE), left.log().clamp(min=_LEAST_RISE)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        gentle = is_gentle(middle.exp())
        low, high = torch.where(gentle, middle, low), torch.where(gentle, high, middle)
    return torch.where(is_gentle(left), left, low.exp())
