"""Annealed importance sampling (Neal, 2001), from a mixture of Gaussians to the posterior.

A chain stays with the Gaussian q_k that it starts from. Its path is q_k (p / q)^beta, where q is
the mixture. So each Gaussian's chains weigh the part of the posterior that it covers best, and the
parts add up to p(x). The target p is the model's stand-in if it has one. One pass of the model then
corrects each weight, so the mean weight is unbiased whatever the errors of the fit and stand-in.

A latent of the corpus is not annealed. Each chain is given a draw of it from the guide, so that the
mean weight is the predictive.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from ppl_models.infer.ais.chains import Chains, Rung, backwards, forwards, ladders
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import Effort, effort_for
from ppl_models.infer.ais.gaussian import Gaussian, Mixture, fit_gaussian
from ppl_models.infer.ais.hamiltonian import Path, State
from ppl_models.infer.ais.pilots import Survey, survey
from ppl_models.infer.ais.runs import Values, standard_log_prob
from ppl_models.infer.ais.search import prior_gaussian, search
from ppl_models.infer.importance import log_mean
from ppl_models.infer.mode import frozen, without_registering
from ppl_models.infer.traces import Guide, Program, as_float64

START_DRAWS = 64
_FEWEST_FOR_A_SEARCH, _FEWEST_FOR_THE_PRIOR = 4, 32  # chains
_NEAR = 5.0  # nats, and one more for each dimension
_FEWEST_FOR_THE_CORPUS = 32  # temperatures: the starts are fitted at one draw of its latents


class Start(NamedTuple):
    gaussian: Gaussian
    chains: int
    target: Program | None  # with None, its chains stay as they are drawn


class Route(NamedTuple):
    """The way from one start to its part of the posterior."""

    start: Start
    path: Path
    rungs: list[Rung]


@contextmanager
def searching(model: Program) -> Iterator[None]:
    """Gradients are for the latents alone, and a move that leads to NaN is simply rejected."""
    with torch.no_grad(), frozen(model), without_registering(model), pyro.validation_enabled(False):
        yield


class Annealer:
    """For one batch, inside `searching`. The guide only says where the fit of a start begins.

    With `temperatures=None`, their number follows from how far each start is from the posterior.
    """

    def __init__(
        self,
        model: Program,
        guide: Guide,
        batch: Any,
        chains: int,
        temperatures: int | None,
        vectorized: bool,
        effort: Effort | None = None,
    ) -> None:
        self.coordinates = coordinates = Coordinates(model, batch, vectorized, guide)
        effort = effort or effort_for(coordinates)
        drawn = coordinates.draws_of(guide, START_DRAWS, vectorized)
        fit, self.program = fit_gaussian(coordinates, drawn, effort)
        starts, self.searched = _starts(coordinates, fit, self.program, chains, effort)
        self.mixture = Mixture({each.gaussian: each.chains / chains for each in starts})
        paths = [partial(self._state, each) for each in starts]
        surveys = [survey(path, path(fit.noise(effort.pilots)), effort) for path in paths]
        fewest = _FEWEST_FOR_THE_CORPUS if coordinates.corpus else 1
        self.routes = [*map(Route, starts, paths, ladders(surveys, temperatures, fewest, effort))]

    @property
    def temperatures(self) -> int:
        return max(len(each.rungs) for each in self.routes)

    @property
    def has_one_mode(self) -> Tensor:
        """[documents]: whether all that the search has found lies near the fit."""
        fit, cover = (self.routes[at].start.gaussian for at in (0, -1))
        return fit.kl_of(cover) < _NEAR + self.coordinates.size

    def forward(self, corpus: Values | None = None) -> Chains:
        """`corpus` has a draw of the corpus's latents for each chain, if they are to differ."""
        ends, log_weights, observed, first = [], [], [], 0
        for start, path, rungs in self.routes:
            if corpus:
                own_draws, first = slice(first, first + start.chains), first + start.chains
                self.coordinates.corpus = {name: each[own_draws] for name, each in corpus.items()}
            state, own = forwards(path, rungs, start.gaussian.noise(start.chains))
            ends.append(x := start.gaussian.colour(state.u))
            correction, beside = self._correction(x, state)
            log_weights.append((own + correction).nan_to_num(-math.inf, neginf=-math.inf))
            observed.append(beside)
        chains = Chains(
            x=torch.cat(ends),
            log_weights=torch.cat(log_weights),
            observed={name: torch.cat([each[name] for each in observed]) for name in observed[0]},
            counts=[each.start.chains for each in self.routes],
        )
        if corpus:  # the search knew one of those draws alone, so its estimate is no check
            self.coordinates.corpus = corpus
            return chains
        if self.searched is not None:
            return chains.checked_against(self.searched.log_mass, self.searched.se)
        # On a stand-in the model's own weights are the check. Otherwise nothing vouches for them.
        return chains._replace(falls_short=self.program is self.coordinates.model)

    def upper_bound(self, found: Chains, latents: Mapping[str, Tensor]) -> Tensor:
        """[documents]: above log p(x) in expectation, if `latents` are a draw from the posterior.

        One chain runs backwards from them, with the moves of `forward`, and takes the place of a
        chain in `found` (Grosse et al., 2015; Brekelmans et al., 2022). It belongs to each start
        with the chance that the mixture would have drawn them from that one.
        """
        x = self.coordinates.of(latents)[None]
        chances = as_float64(self.mixture.log_parts(x)[:, 0]).softmax(0)
        places = torch.eye(len(found.log_weights), dtype=torch.bool, device="cpu")[..., None]
        bounds = []
        for (start, path, rungs), own in zip(
            self.routes, places.split(found.counts, 1), strict=True
        ):
            state = path(start.gaussian.whiten(x))
            log_weight = backwards(path, rungs, state) + self._correction(x, state)[0]
            replaced = torch.where(own, log_weight, found.log_weights[:, None])
            bounds.append(log_mean(replaced).mean(0))
        return torch.where(chances > 0, chances * torch.stack(bounds), 0).sum(0)

    def _state(self, start: Start, u: Tensor) -> State:
        standard = standard_log_prob(u)
        if start.target is None:
            return State(u, standard, torch.zeros_like(standard), -u, torch.zeros_like(u))
        x = start.gaussian.colour(u)
        log_p, gradient = self.coordinates.with_gradient(start.target, x)
        log_q, q_gradient = self.mixture.with_gradient(x)
        pulled = start.gaussian.pull_back(gradient - q_gradient)
        return State(u, standard, log_p - log_q, -u, pulled)

    def _correction(self, x: Tensor, state: State) -> tuple[Tensor, dict[str, Tensor]]:
        """The model's log-density over the target's, and the model's other observed sites."""
        log_p, observed = self.coordinates.log_joint(self.coordinates.model, x)
        log_q = self.mixture.log_parts(x).logsumexp(0)
        correction = as_float64(log_p) - as_float64(log_q) - as_float64(state.ratio)
        return correction, {name: as_float64(each) for name, each in observed.items()}


def _starts(
    coordinates: Coordinates, fit: Gaussian, target: Program, chains: int, effort: Effort
) -> tuple[list[Start], Survey | None]:
    """The fit covers one mode, and a stand-in may miss more. So spare chains start elsewhere."""
    if target is coordinates.model and chains >= _FEWEST_FOR_A_SEARCH:
        cover, searched = search(coordinates, fit, effort)
        half = chains // 2
        return [Start(fit, chains - half, target), Start(cover, half, target)], searched
    if target is not coordinates.model and chains >= _FEWEST_FOR_THE_PRIOR:
        prior = prior_gaussian(fit, coordinates.draws_from_prior(START_DRAWS))
        quarter = chains // 4
        return [Start(fit, chains - quarter, target), Start(prior, quarter, None)], None
    return [Start(fit, chains, target)], None
