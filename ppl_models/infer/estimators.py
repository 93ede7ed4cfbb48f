"""`estimate`: log p(x) for each document of a batch, with what shows whether to trust it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_models.hardware import pick_precision
from ppl_models.infer.check import require_valid
from ppl_models.infer.importance import importance_weights
from ppl_models.infer.mode import in_mode
from ppl_models.infer.options import Estimating
from ppl_models.infer.refine import refine
from ppl_models.infer.smc import require_sequential, smc
from ppl_models.infer.traces import Guide, no_guide, run_sites
from ppl_models.infer.weights import effective_size, is_loose, log_mean, pareto_k
from ppl_models.nets.precision import allow_precision

_CHUNK_TOKENS = 2048  # that the decoder takes at a time, over a chunk's particles
_CHUNK_NUMBERS = 2**19
_ROOM = 2**8
_PARTICLES_A_DRAW = 8  # SMC's particles are not draws from the guide, so the ELBO needs its own


class Estimate(NamedTuple):
    """Each of shape [documents], on the CPU; the numbers in float64."""

    log_likelihood: Tensor  # its exponential is unbiased, so it is a lower bound in expectation
    elbo: Tensor
    kl: dict[str, Tensor]  # by site
    ess: Tensor  # the effective sample size; for SMC, the lowest at any sentence
    pareto_k: Tensor  # NaN for SMC, for 20 particles or fewer, and for equal weights
    loose: Tensor  # whether those two show that log_likelihood is probably too low


def estimate(model: Any, guide: Guide | None, batch: Any, **options: Any) -> Estimate:
    """The options are `particles`, `estimator` ("is" or "smc") and `refine`, as for `evaluate`.

    It draws from torch's global stream. A guide that would give a wrong number is refused.
    """
    parsed = Estimating.parse(options)
    with in_mode(model, guide, training=False):
        require_valid(model, guide, batch)
        return run_estimator(model, guide, batch, parsed)


@torch.no_grad()
def run_estimator(model: Any, guide: Guide | None, batch: Any, options: Estimating) -> Estimate:
    if guide is None:  # with no latents, one pass is exact
        guide, options = no_guide, Estimating.parse({"particles": 1})
    particles, sequential = options.particles, options.estimator == "smc"
    if sequential:
        require_sequential(run_sites(guide, batch))
    if options.refine:
        # Any guide gives a valid bound, so the search for one need not be precise.
        with allow_precision(pick_precision("auto", batch.device)):
            guide = refine(model, guide, batch, options.refine)
    draws = math.ceil(particles / _PARTICLES_A_DRAW) if sequential else particles
    log_weights, kl = importance_weights(model, guide, batch, draws, chunk_for(batch))
    if sequential:
        log_likelihood, ess = smc(model, guide, batch, particles)
        k = torch.full_like(ess, math.nan)
    else:
        log_likelihood, ess, k = (of(log_weights) for of in (log_mean, effective_size, pareto_k))
    loose = is_loose(ess, k, particles) | (particles == 1 and bool(kl))  # one can show nothing
    return Estimate(log_likelihood, log_weights.mean(0), kl, ess, k, loose)


def chunk_for(batch: Any) -> int:
    """How many particles to score at a time."""
    if hasattr(batch, "tokens"):
        return max(1, _CHUNK_TOKENS // batch.tokens.numel())
    # A GMVAE has a z for each component, so each of its vectors is given room for many numbers.
    numbers = batch.x.numel() if hasattr(batch, "sentence_mask") else _ROOM * len(batch)
    return max(1, _CHUNK_NUMBERS // numbers)
