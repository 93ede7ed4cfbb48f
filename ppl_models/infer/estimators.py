"""`estimate`: log p(x) for each document of a batch, with what shows whether to trust it."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.hardware import pick_precision
from ppl_models.infer.ais.annealing import Annealer, searching
from ppl_models.infer.ais.chains import standard_error
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import FIRST_PASS, effort_for, is_small
from ppl_models.infer.ais.slots import CannotAnneal, NothingToAnneal
from ppl_models.infer.ais.stand_in import has_stand_in
from ppl_models.infer.check.guide import require_valid
from ppl_models.infer.config import Estimator, EstimatorConfig
from ppl_models.infer.float64 import has_decoder
from ppl_models.infer.importance import (
    Draws,
    chunk_for,
    effective_size,
    importance_weights,
    is_loose,
    log_mean,
    pareto_k,
)
from ppl_models.infer.mode import device_of, evaluating, modules_among
from ppl_models.infer.precision import computing_in
from ppl_models.infer.refine import refined
from ppl_models.infer.smc import require_sequential, smc
from ppl_models.infer.traces import Guide, Program, corpus_draws, no_guide
from ppl_models.isolation import ordinary_batch
from ppl_models.seeding import seeded

C = TypeVar("C", bound=EstimatorConfig)

_PARTICLES = 32  # by default, except for annealing
# SMC's particles and annealing's chains are not draws from the guide, so the ELBO needs its own.
_PARTICLES_A_DRAW, _CHAINS_A_DRAW = 8, 4
_DRAWS_OF_THE_CORPUS = 256  # as many as annealing's chains would have had
_MOST_AT_ONCE, _MOST_NUMBERS = 256, 2**13  # documents that are annealed together, and their latents
_MANY = 16  # documents, from which a first pass saves time
_SETTLED = 0.12  # nats: the largest standard error that it may leave
_UNDERSTATED = 1.2  # a guide's lucky draws raise its estimate, and also shrink its standard error
_CHEAP_DRAWS = 128  # at least, for the ELBO of a stand-in


class Estimate(NamedTuple):
    """Each of shape [documents], on the CPU; the numbers in float64."""

    log_likelihood: Tensor  # its exponential is unbiased, so it is a lower bound in expectation
    elbo: Tensor
    kl: dict[str, Tensor]  # by site
    ess: Tensor  # the effective sample size; for SMC, the lowest at any sentence
    pareto_k: Tensor  # NaN for SMC, for 20 particles or fewer, and for equal weights
    loose: Tensor  # whether those two show that log_likelihood is probably too low
    observed: dict[str, Tensor]  # log p(site | text), for each observed site beside a text
    se: Tensor  # the standard error of log_likelihood; NaN unless it is by annealing
    estimator: str  # the one that was used


def estimate(
    model: Program,
    guide: Guide | None,
    batch: Any,
    *,
    particles: int | None = None,
    estimator: Estimator | None = None,
    temperatures: int | None = None,
    refine: int = 0,
) -> Estimate:
    """Estimate log p(x) for each document of one batch, drawing from torch's global stream.

    Args:
        model: A Pyro model with its sites in the documents' plate.
        guide: Its guide, or None if it has no latents. One that would give a wrong number is
            refused.
        batch: What both are called with.
        particles, estimator, temperatures, refine: As for `Run.evaluate`.

    Returns:
        Tensors with a value for each document: `log_likelihood`, `se`, `elbo`, `ess`, `pareto_k`
        and `loose`, and dicts of them by site in `kl` and `observed`. It names its `estimator`.

    Examples:
        >>> toy = ppl.LinearGaussian()
        >>> documents, untrained = toy.sample(2), ppl.guides.MeanField(toy)
        >>> found = ppl.estimate(toy, untrained, toy.collate(documents), estimator="ais")
        >>> (found.log_likelihood - toy.log_likelihood(documents)).abs() < 0.1
        tensor([True, True])
    """
    config = EstimatorConfig.of(
        particles=particles, estimator=estimator, temperatures=temperatures, refine=refine
    )
    batch = ordinary_batch(batch)
    with evaluating(model, guide, None):
        vectorized = require_valid(model, guide, batch)
        return run_estimator(model, guide, batch, resolved(config, model, guide, batch), vectorized)


@torch.no_grad()
def resolved(config: C, model: Program, guide: Guide | None, batch: Any) -> C:
    """With the estimator and the particles that this model takes by default."""
    with seeded(0, device_of(model, guide)):
        is_offered = guide is not None and has_stand_in(model, batch)
        wants_annealing = is_offered or config.temperatures is not None
        estimator = config.estimator or ("ais" if wants_annealing else "is")
        usual = _PARTICLES
        if estimator == "ais" and guide is not None:
            try:
                with searching(model):
                    usual = effort_for(Coordinates(model, batch, guide=guide)).chains
            except NothingToAnneal:
                return config.model_copy(
                    update={"estimator": "is", "temperatures": None}
                    | {"particles": config.particles or _DRAWS_OF_THE_CORPUS}
                )
            except CannotAnneal:
                if config.estimator or config.temperatures:
                    raise
                estimator = "is"
    if config.temperatures and estimator != "ais":
        raise InputError(f'temperatures is for the estimator "ais", not for "{estimator}".')
    return config.model_copy(
        update={"estimator": estimator, "particles": config.particles or usual}
    )


@torch.no_grad()
def first_pass(
    model: Program, guide: Guide | None, batch: Any, config: Any, vectorized: bool
) -> Estimate | None:
    """Many documents of a small model, annealed briefly. Those that are `loose` need more.

    It is None if that is not the default's work, or if any posterior has several modes: so short a
    search might then have missed one of another document's.
    """
    if guide is None or config.estimator != "ais" or config.temperatures or config.refine:
        return None
    with searching(model):
        coordinates = Coordinates(model, batch, vectorized, guide)
        effort = effort_for(coordinates)
        is_default = is_small(effort) and config.particles == effort.chains
        # The mean over the corpus's latents needs all of its draws.
        if not is_default or coordinates.documents < _MANY or coordinates.corpus:
            return None
        annealer = Annealer(model, guide, batch, FIRST_PASS.chains, None, vectorized, FIRST_PASS)
        if not annealer.has_one_mode.all():
            return None
        found = _annealed(annealer, guide, config.particles, vectorized)
    return found._replace(loose=found.loose | ~(found.se < _SETTLED))


def annealed_at_once(model: Program, guide: Guide, batch: Any) -> int:
    """How many documents like this batch's one to anneal together."""
    with searching(model):
        coordinates = Coordinates(model, batch, guide=guide)
        if has_decoder(coordinates.sites) or has_stand_in(model, batch):
            return 1
    return max(1, min(_MOST_AT_ONCE, _MOST_NUMBERS // coordinates.size))


@torch.no_grad()
def run_estimator(
    model: Program, guide: Guide | None, batch: Any, config: Any, vectorized: bool
) -> Estimate:
    """`config` is `resolved`. `vectorized` says whether the pair takes many particles at once."""
    if guide is None:  # with no latents, one pass is exact
        guide, vectorized = no_guide, False
        config = EstimatorConfig.parse({"particles": 1, "estimator": "is"})
    particles, sequential = config.particles, config.estimator == "smc"
    if sequential:
        require_sequential(model, guide, batch, vectorized)
    if config.refine:
        # Any guide gives a valid bound, so the search for one need not be precise.
        precision = pick_precision("auto", device_of(model, guide))
        with computing_in(precision, modules_among(model, guide)):
            guide = refined(model, guide, batch, config.refine)
    if config.estimator == "ais":
        with searching(model):
            annealer = Annealer(model, guide, batch, particles, config.temperatures, vectorized)
            return _annealed(annealer, guide, particles, vectorized)
    draws = math.ceil(particles / _PARTICLES_A_DRAW) if sequential else particles
    chunk = chunk_for(model, batch) if vectorized else None
    log_weights, kl, observed = importance_weights(model, guide, batch, draws, chunk)
    if sequential:
        log_likelihood, ess = smc(model, guide, batch, particles)
        k = torch.full_like(ess, math.nan)
    else:
        log_likelihood, ess, k = (of(log_weights) for of in (log_mean, effective_size, pareto_k))
    return Estimate(
        log_likelihood=log_likelihood,
        elbo=log_weights.mean(0),
        kl=kl,
        ess=ess,
        pareto_k=k,
        loose=is_loose(ess, k, particles) | (particles == 1 and bool(kl)),  # one can show nothing
        observed=_given_the_text(observed, log_weights),
        se=torch.full_like(ess, math.nan),
        estimator=config.estimator,
    )


def _annealed(annealer: Annealer, guide: Guide, particles: int, vectorized: bool) -> Estimate:
    """Its chains' estimate, with an ELBO from that many draws of the guide."""
    coordinates = annealer.coordinates
    model, batch, runner = coordinates.model, coordinates.batch, coordinates.runner
    corpus = corpus_draws(guide, batch, runner.corpus_latents, particles, vectorized)
    chains, chunk = annealer.forward(corpus), chunk_for(model, batch)

    def draws(program: Program, count: int, chunk: int) -> Draws:
        return importance_weights(program, guide, batch, count, chunk if vectorized else None)

    if (stand_in := annealer.program) is model:
        log_weights, kl, _ = draws(model, particles, chunk)
        # The guide may know of a mode that the search has missed. Its best draw may be luck.
        others = log_weights.sort(0).values[:-1] if particles > 1 else log_weights
        error = _UNDERSTATED * standard_error(others, [len(others)])
        chains = chains.checked_against(log_mean(others), error)
    else:  # the stand-in's ELBO, and its error at a few draws that it shares with the model
        log_weights, kl, _ = draws(stand_in, max(_CHEAP_DRAWS, particles), runner.chunk)
        seed, count = int(torch.randint(2**62, [])), -(-particles // _CHAINS_A_DRAW)
        for sign, program in ((1, model), (-1, stand_in)):
            with seeded(seed, device_of(model, guide)):
                log_weights += sign * draws(program, count, chunk).log_weights.mean(0)
    return Estimate(
        log_likelihood=chains.log_likelihood,
        elbo=log_weights.mean(0),
        kl=kl,
        ess=effective_size(chains.log_weights),
        pareto_k=pareto_k(chains.log_weights),
        loose=chains.loose,
        observed=_given_the_text(chains.observed, chains.log_weights),
        se=chains.se,
        estimator="ais",
    )


def _given_the_text(observed: dict[str, Tensor], log_weights: Tensor) -> dict[str, Tensor]:
    return {k: log_mean(log_weights + each) - log_mean(log_weights) for k, each in observed.items()}
