"""log p(x) by importance sampling (eq. 21), for each document."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from pyro.infer.importance import vectorized_importance_weights
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.terms import Guide, elbo_terms, sample_sites


class Estimate(NamedTuple):
    """Each of shape [documents], in float64, on the CPU."""

    log_likelihood: Tensor  # log of the mean weight
    elbo: Tensor  # mean of the log weights, and so never above log_likelihood
    kl: dict[str, Tensor]  # by site


@torch.no_grad()
def importance_estimate(
    model: Any, guide: Guide, batch: Any, particles: int, chunk: int
) -> Estimate:
    """Draw `chunk` particles at a time. Only running sums are kept, so memory does not grow."""
    log_total = torch.full([len(batch)], -math.inf, dtype=torch.float64)
    elbo = torch.zeros_like(log_total)
    kl: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(elbo))
    for done in range(0, particles, chunk):
        shape = (min(chunk, particles - done), len(batch))
        # The weights that Pyro returns are summed over documents, so take them from the traces.
        _, model_trace, guide_trace = vectorized_importance_weights(
            model, guide, batch, num_samples=shape[0], max_plate_nesting=1
        )
        log_p, log_q = (
            sum(_exact(site["log_prob"], shape) for site in sample_sites(trace).values())
            for trace in (model_trace, guide_trace)
        )
        log_weights = torch.as_tensor(log_p - log_q)  # [particles, documents]
        log_total = torch.logaddexp(log_total, log_weights.logsumexp(0))
        elbo += log_weights.sum(0) / particles
        for name, term in elbo_terms(model_trace, guide_trace).kl.items():
            kl[name] += _exact(term, shape).sum(0) / particles
    return Estimate(log_total - math.log(particles), elbo, dict(kl))


def _exact(values: Tensor, shape: tuple[int, int]) -> Tensor:
    if values.dim() > len(shape) or values.shape[-1:] != shape[-1:]:
        raise InputError(
            f"A site's log-density has shape {list(values.shape)}, not [particles, documents]. "
            'A guide samples inside pyro.plate("documents", len(batch)).'
        )
    return values.cpu().double().expand(shape)  # MPS has no float64
