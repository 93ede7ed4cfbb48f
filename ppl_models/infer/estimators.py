"""`estimate`: log p(x) for each document of a batch, with what shows whether to trust it."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.hardware import pick_precision
from ppl_models.infer.check.guide import require_valid
from ppl_models.infer.config import EstimatorConfig
from ppl_models.infer.importance import (
    effective_size,
    importance_weights,
    is_loose,
    log_mean,
    pareto_k,
)
from ppl_models.infer.mode import computing_in, device_of, evaluating
from ppl_models.infer.refine import refined
from ppl_models.infer.smc import require_sequential, smc
from ppl_models.infer.traces import Guide, Program, no_guide, run_sites
from ppl_models.seeding import seeded

_CHUNK_TOKENS = 2048  # that the decoder takes at a time, over a chunk's particles
_CHUNK_NUMBERS = 2**21  # in the values of any other model's sites
_PARTICLES_A_DRAW = 8  # SMC's particles are not draws from the guide, so the ELBO needs its own


class Estimate(NamedTuple):
    """Each of shape [documents], on the CPU; the numbers in float64."""

    log_likelihood: Tensor  # its exponential is unbiased, so it is a lower bound in expectation
    elbo: Tensor
    kl: dict[str, Tensor]  # by site
    ess: Tensor  # the effective sample size; for SMC, the lowest at any sentence
    pareto_k: Tensor  # NaN for SMC, for 20 particles or fewer, and for equal weights
    loose: Tensor  # whether those two show that log_likelihood is probably too low
    observed: dict[str, Tensor]  # log p(site | text), for each observed site beside a text


def estimate(
    model: Program,
    guide: Guide | None,
    batch: Any,
    *,
    particles: int = 32,
    estimator: Literal["is", "smc"] = "is",
    refine: int = 0,
) -> Estimate:
    """Estimate log p(x) for each document of one batch, drawing from torch's global stream.

    Args:
        model: A Pyro model with its sites in the documents' plate.
        guide: Its guide, or None if it has no latents. One that would give a wrong number is
            refused.
        batch: What both are called with.
        particles: Draws of the latents for each document.
        estimator: "is" for importance sampling, or "smc" for sequential Monte Carlo.
        refine: First fit the guide to each document for this many steps.

    Returns:
        Tensors with a value for each document: `log_likelihood`, `elbo`, `ess`, `pareto_k` and
        `loose`, and dicts of them by site in `kl` and `observed`.

    Example:
        >>> found = ppl.estimate(model, guide, batch, particles=4)
        >>> bool((found.log_likelihood >= found.elbo).all())
        True
    """
    config = EstimatorConfig.pick(locals())
    with evaluating(model, guide, None):
        return run_estimator(model, guide, batch, config, require_valid(model, guide, batch))


@torch.no_grad()
def run_estimator(
    model: Program, guide: Guide | None, batch: Any, config: EstimatorConfig, vectorized: bool
) -> Estimate:
    """`vectorized` says whether the pair can take many particles at once."""
    if guide is None:  # with no latents, one pass is exact
        guide, config, vectorized = no_guide, EstimatorConfig.parse({"particles": 1}), False
    particles, sequential = config.particles, config.estimator == "smc"
    if sequential:
        require_sequential(model, guide, batch, vectorized)
    if config.refine:
        # Any guide gives a valid bound, so the search for one need not be precise.
        with computing_in(pick_precision("auto", device_of(model, guide)), model, guide):
            guide = refined(model, guide, batch, config.refine)
    draws = math.ceil(particles / _PARTICLES_A_DRAW) if sequential else particles
    chunk = chunk_for(model, batch) if vectorized else None
    log_weights, kl, observed = importance_weights(model, guide, batch, draws, chunk)
    if sequential:
        log_likelihood, ess = smc(model, guide, batch, particles)
        k = torch.full_like(ess, math.nan)
    else:
        log_likelihood, ess, k = (of(log_weights) for of in (log_mean, effective_size, pareto_k))
    loose = is_loose(ess, k, particles) | (particles == 1 and bool(kl))  # one can show nothing
    beside = {
        name: log_mean(log_weights + each) - log_mean(log_weights)
        for name, each in observed.items()
    }
    return Estimate(log_likelihood, log_weights.mean(0), kl, ess, k, loose, beside)


def chunk_for(model: Program, batch: Any) -> int:
    """How many particles to score at a time."""
    with seeded(0, device_of(model)):  # so that looking does not move the stream
        sites = run_sites(model, batch).values()
    if tokens := sum(s["value"].numel() for s in sites if isinstance(s["fn"], PlannedLikelihood)):
        return max(1, _CHUNK_TOKENS // tokens)
    return max(1, _CHUNK_NUMBERS // max(1, sum(site["value"].numel() for site in sites)))
