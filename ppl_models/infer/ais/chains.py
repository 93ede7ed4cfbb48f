"""Independent chains along a path, forwards and backwards, and how far to trust their weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_models.infer.ais.effort import Effort
from ppl_models.infer.ais.hamiltonian import Kernel, Path, State, move, weighed
from ppl_models.infer.ais.pilots import Survey
from ppl_models.infer.importance import log_mean
from ppl_models.infer.traces import as_float64

_UNEVEN = 2.0  # nats from the median weight to the mean, beyond which an estimate is loose
_HARMLESS = 0.25  # nats by which another estimate may always be higher


class Rung(NamedTuple):
    """One temperature. A chain is weighed for the `rise` to `beta`, and then moves there."""

    beta: Tensor
    rise: Tensor
    kernel: Kernel


def ladders(
    surveys: list[Survey], temperatures: int | None, fewest: int, effort: Effort
) -> list[list[Rung]]:
    """For each start. With `temperatures=None`, a long path to much of the mass gets the most."""
    shares = torch.stack([each.log_mass for each in surveys]).softmax(0).nan_to_num(1)
    found = []
    for survey, share in zip(surveys, shares, strict=True):
        # With T perfect moves, the log-weights have a variance of length^2 / T.
        needed = math.ceil(float((share * survey.length.square()).max()) / effort.variance)
        found.append(_ladder(survey, temperatures or min(max(needed, fewest), effort.temperatures)))
    return found


def _ladder(survey: Survey, temperatures: int) -> list[Rung]:
    """That many temperatures, shared evenly between the pilots' legs."""
    legs, rungs, before = len(survey.kernels), [], survey.betas[0]
    for count in range(1, temperatures + 1):
        leg = math.ceil(count * legs / temperatures) - 1
        low, high, share = *survey.betas[leg : leg + 2], count * legs / temperatures - leg
        # A leg may span powers of ten.
        beta = torch.where(low > 0, high * (low / high) ** (1 - share), share * high)
        rungs.append(Rung(beta, beta - before, survey.kernels[leg]))
        before = beta
    return rungs


def forwards(path: Path, rungs: list[Rung], u: Tensor) -> tuple[State, Tensor]:
    """Where chains from u end, and their log-weights, [chains, documents]."""
    state, log_weights = path(u), as_float64(torch.zeros_like(u[..., 0]))
    for beta, rise, kernel in rungs:
        log_weights += weighed(as_float64(state.ratio), rise)
        state, _ = move(path, state, beta, kernel)
    return state, log_weights


def backwards(path: Path, rungs: list[Rung], state: State) -> Tensor:
    """The log-weights of chains that ended in this state, with their way there drawn anew."""
    log_weights = as_float64(torch.zeros_like(state.ratio))
    for beta, rise, kernel in reversed(rungs):
        state, _ = move(path, state, beta, kernel)
        log_weights += weighed(as_float64(state.ratio), rise)
    return log_weights


class Chains(NamedTuple):
    """The weights are in float64, on the CPU."""

    x: Tensor  # [chains, documents, size], where they ended
    log_weights: Tensor  # [chains, documents]
    observed: dict[str, Tensor]  # each observed site beside a text, like `log_weights`
    counts: list[int]  # how many began at each start, in their order
    falls_short: Tensor | bool = False  # whether there may be mass that the chains did not find

    @property
    def log_likelihood(self) -> Tensor:
        return log_mean(self.log_weights)

    @property
    def se(self) -> Tensor:
        return standard_error(self.log_weights, self.counts)

    @property
    def loose(self) -> Tensor:
        """Whether the estimate is probably too low, by more than `se` says."""
        strata = self.log_weights.split(self.counts)
        typical = torch.cat([_median(each).expand_as(each) for each in strata])
        is_lucky = ~(self.log_likelihood - log_mean(typical) < _UNEVEN)
        return is_lucky | self.falls_short | self.se.isnan()

    def checked_against(self, other: Tensor, other_se: Tensor) -> "Chains":
        """They fall short where another estimate is higher by more than the two errors explain."""
        margin = (3 * torch.hypot(self.se, other_se)).clamp(min=_HARMLESS)
        return self._replace(falls_short=(other - self.log_likelihood > margin) | self.falls_short)


def _median(values: Tensor) -> Tensor:
    """Midway between the two middle ones. torch's is the lower, and its quantile fails at -inf."""
    return (values.median(0).values - (-values).median(0).values) / 2


def standard_error(log_weights: Tensor, counts: list[int]) -> Tensor:
    """Of the log of the mean weight, by the delta method, with strata of these sizes."""
    if min(counts) == 1:
        return torch.full_like(log_weights[0], math.nan)
    strata = log_weights.softmax(0).split(counts)
    return torch.stack([len(each) * each.var(0) for each in strata]).sum(0).sqrt()
