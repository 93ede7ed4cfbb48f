"""log p(x) by importance sampling (eq. 21), for each document."""

from collections import defaultdict
from typing import Any, NamedTuple, cast

import torch
from pyro.infer.importance import vectorized_importance_weights
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.terms import elbo_terms
from ppl_models.infer.traces import Guide, exactly, sample_sites


class Draws(NamedTuple):
    """In float64, on the CPU."""

    log_weights: Tensor  # [particles, documents]
    kl: dict[str, Tensor]  # by site, each [documents]


@torch.no_grad()
def importance_weights(model: Any, guide: Guide, batch: Any, particles: int, chunk: int) -> Draws:
    """Draw `chunk` particles at a time. Of each, only its weight is kept."""
    log_weights = []
    kl: dict[str, Any] = defaultdict(float)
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
        log_weights.append(cast(Tensor, log_p - log_q))
        for name, term in elbo_terms(model_trace, guide_trace).kl.items():
            kl[name] += _exact(term, shape).sum(0) / particles
    return Draws(torch.cat(log_weights), dict(kl))


def _exact(values: Tensor, shape: tuple[int, int]) -> Tensor:
    if values.dim() > len(shape) or values.shape[-1:] != shape[-1:]:
        raise InputError(
            f"A site's log-density has shape {list(values.shape)}, not [particles, documents]. "
            'A guide samples inside pyro.plate("documents", len(batch)).'
        )
    return exactly(values).expand(shape)
