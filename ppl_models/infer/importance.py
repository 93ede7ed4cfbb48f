"""Each document's importance weights (eq. 21), and how far they can be trusted.

Weights are logs, of shape [particles, documents].
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple, cast

import torch
from pyro.infer.enum import get_importance_trace
from pyro.infer.importance import vectorized_importance_weights
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.sites import mask_faults
from ppl_models.infer.float64 import computing_as, scoring_dtype
from ppl_models.infer.mode import device_of
from ppl_models.infer.structure import structure_of
from ppl_models.infer.terms import Draw, log_probs, score, scored_as_the_likelihood
from ppl_models.infer.traces import (
    MOST_PLATES,
    Guide,
    Program,
    as_float64,
    enumerating,
    in_particles,
    refuse_subsampling,
    run_sites,
)
from ppl_models.protocol import named_sites_of
from ppl_models.seeding import seeded

_CHUNK_TOKENS = 2048  # that the decoder takes at a time, over a chunk's particles
_CHUNK_NUMBERS = 2**21  # in the values of any other model's sites


class Draws(NamedTuple):
    """In float64, on the CPU."""

    log_weights: Tensor  # [particles, documents]
    kl: dict[str, Tensor]  # by family, each [documents]
    observed: dict[str, Tensor]  # of the observed sites beside a text, each like `log_weights`


@torch.no_grad()
def importance_weights(
    model: Program, guide: Guide, batch: Any, particles: int, chunk: int | None
) -> Draws:
    """Draw `chunk` particles at a time, or with None one at a time and in no outer plate.

    A latent of the corpus is drawn from the guide and gets no weight, which gives the predictive.
    """
    log_weights, observed = [], defaultdict(list)
    kl: dict[str, Any] = defaultdict(float)
    enumerates = bool(structure_of(model, batch).names("enumerated"))
    for done in range(0, particles, chunk or 1):
        size = chunk and min(chunk, particles - done)
        draw = _sampled(model, guide, batch, size, enumerates).as_scored()
        if not done and (faults := [*mask_faults(draw.model, draw.guide)]):
            raise GuideError(faults[:1])  # the documents that were checked may have had no mask
        refuse_subsampling(draw.plate, draw.model)
        with computing_as(scoring_dtype(draw.model)):
            # Pyro has scored the sites in the model's precision. Only a decoder's score is kept.
            score(
                {k: s for k, s in draw.model.items() if not isinstance(s["fn"], PlannedLikelihood)}
            )
            score(draw.guide)
            log_p = log_probs(draw.model)
            kls, shape = draw.kl(log_p, named_sites_of(model)), (size or 1, draw.plate.size)
        for name, term in kls.items():
            kl[name] += as_float64(term).expand(shape).sum(0) / particles
        counted = {*draw.latents, *scored_as_the_likelihood(draw.model)}
        for name in [name for name in log_p if name not in counted]:
            observed[name].append(as_float64(log_p.pop(name)).expand(shape))
        total = sum(map(as_float64, log_p.values())) - sum(map(as_float64, draw.log_q().values()))
        log_weights.append(cast(Tensor, total).expand(shape))
    beside = {name: torch.cat(each) for name, each in observed.items()}
    return Draws(torch.cat(log_weights), dict(kl), beside)


def _sampled(
    model: Program, guide: Guide, batch: Any, particles: int | None, enumerates: bool
) -> Draw:
    """The traces of Pyro's importance sampler, whose own weights are sums over the documents."""
    if particles is not None and not enumerates:
        _, *traces = vectorized_importance_weights(
            model, guide, batch, num_samples=particles, max_plate_nesting=1
        )
        return Draw.of(*traces)
    # That sampler always adds a plate, and puts it outside any enumeration. This is its core.
    pair = enumerating(in_particles(model, particles)), in_particles(guide, particles)
    return Draw.of(*get_importance_trace("flat", MOST_PLATES, *pair, [batch], {}))


def chunk_for(model: Program, batch: Any) -> int:
    """How many particles to score at a time."""
    with seeded(0, device_of(model)):  # so that looking does not move the stream
        sites = run_sites(model, batch).values()
    texts = (site for site in sites if isinstance(site["fn"], PlannedLikelihood))
    if tokens := sum(site["value"].numel() for site in texts if not site["fn"].takes_one_pass):
        return max(1, _CHUNK_TOKENS // tokens)
    return max(1, _CHUNK_NUMBERS // max(1, sum(site["value"].numel() for site in sites)))


_LEAST_TAIL = 5
_FLAT = 1e-3  # nats: weights that are closer than this differ by rounding
_FEW = 5  # effective particles, with which p(x) is uncertain by about a half
_HEAVY = 0.7  # the Pareto k above which more particles hardly help (Vehtari et al., 2024)


def log_mean(log_weights: Tensor) -> Tensor:
    return log_weights.logsumexp(0) - math.log(len(log_weights))


def effective_size(log_weights: Tensor) -> Tensor:
    """(sum w)^2 / sum w^2: from 1, when one particle has all the weight, to their number."""
    return 1 / log_weights.softmax(0).square().sum(0)


def resampled(log_weights: Tensor, count: int) -> Tensor:
    """Ancestors, [count, documents]. Each has its expected number of children, to within 1."""
    particles, documents = log_weights.shape
    offsets = torch.rand(documents, 1, dtype=torch.float64, device="cpu")
    points = (torch.arange(count, device="cpu") + offsets) / count
    edges = log_weights.softmax(0).cumsum(0).T.contiguous()
    return torch.searchsorted(edges, points, right=True).clamp(max=particles - 1).T


def pareto_k(log_weights: Tensor) -> Tensor:
    """The shape of the largest weights' tail; NaN if there are too few, or they are equal."""
    size = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    shapes = log_weights.new_full(log_weights.shape[1:], math.nan)
    if size >= _LEAST_TAIL:
        for d, top in enumerate(log_weights.topk(size + 1, 0).values.T):
            if top[0] - top[-1] > _FLAT and top.isfinite().all():
                weights = (top - top[0]).clamp(min=-300).exp()
                excess = (weights[:-1] - weights[-1]).clamp(min=1e-200)
                with torch.device(excess.device):  # Pyro makes its grid on the default one
                    shapes[d] = fit_generalized_pareto(excess)[0]
    return shapes


def is_loose(ess: Tensor, k: Tensor, particles: int) -> Tensor:
    """With few particles k is noisy, so it counts only where the weights are uneven too."""
    return (ess < (particles + 1) / 2) & ((ess < _FEW) | (k > _HEAVY))
