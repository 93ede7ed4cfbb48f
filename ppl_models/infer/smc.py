"""log p(x) by sequential Monte Carlo, one sentence at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.by_sentence import by_sentence
from ppl_models.distributions.tokens import Tokens
from ppl_models.errors import InputError
from ppl_models.infer.traces import Guide, Sites, exactly, run_sites, values_of
from ppl_models.infer.weights import effective_size, log_mean


@torch.no_grad()
def smc(
    model: Any, guide: Guide, batch: Any, particles: int, threshold: float = 0.5
) -> tuple[Tensor, Tensor]:
    """Each document's estimate of log p(x), and its lowest effective sample size on the way.

    Particles are resampled when that size falls under the share `threshold` of their number.
    """
    q = run_sites(guide, batch, particles)
    require_sequential(q)
    latents, mask = values_of(q), batch.sentence_mask.cpu()
    p = run_sites(model, batch, particles, given=latents)
    # Paid at once, z_t's ratio would thin the particles out before any sentence had spoken for
    # them. Spread evenly, it is the same by the end.
    share = (_score(p["z_t"]["fn"], latents["z_t"]) - _score(q["z_t"]["fn"], latents["z_t"])) / (
        mask.sum(1)
    )
    log_weights = torch.zeros_like(share)  # [particles, documents]
    lowest = effective_size(log_weights)
    caches: dict[int, Any] = {}

    for i in range(mask.shape[1]):
        proposal = _each(q, latents["z"])
        drawn = proposal.sample()
        latents["z"] = torch.cat([latents["z"][..., :i, :], drawn[..., i:, :]], -2)
        p = run_sites(model, batch, particles, given=latents)
        log_ratio = _score(_each(p, latents["z"]), latents["z"]) - _score(proposal, drawn)
        gain = share + log_ratio[..., i] + _sentence_log_prob(p, i, caches)
        log_weights = log_weights + torch.where(mask[:, i], gain, 0)

        size = effective_size(log_weights)
        lowest = torch.minimum(lowest, size)
        due = (size < threshold * particles) & mask[:, i + 1 :].any(1)
        if due.any():
            ancestors = torch.where(
                due, _systematic(log_weights), torch.arange(particles, device="cpu")[:, None]
            )
            # The survivors all get the mean weight, so that it goes on estimating p(x).
            log_weights = torch.where(due, log_mean(log_weights), log_weights)
            share = share.gather(0, ancestors)
            ancestors = ancestors.to(drawn.device)
            documents = torch.arange(len(batch), device=drawn.device)
            latents = {name: value[ancestors, documents] for name, value in latents.items()}
            for d, cache in caches.items():
                cache.reorder_cache(ancestors[:, d])
            q = run_sites(guide, batch, particles, given=latents)  # its z may depend on z_t
    return log_mean(log_weights), lowest


def require_sequential(guide: Sites) -> None:
    if list(guide) != ["z_t", "z"]:
        cause = f"samples {', '.join(guide)}, where SMC needs z_t and then z"
    elif by_sentence(guide["z"]["fn"], guide["z"]["value"]) is None:
        cause = f"draws all sentences' z together, from a {type(guide['z']['fn']).__name__}"
    else:
        return
    raise InputError(
        f"SMC draws one sentence at a time, and this guide {cause}. It takes a z that is "
        'independent across sentences, such as a Padded, or a MarkovChain. Use the estimator "is".'
    )


def _each(sites: Sites, z: Tensor) -> Distribution:
    each = by_sentence(sites["z"]["fn"], z)
    assert each is not None
    return each if each.batch_shape == z.shape[:-1] else each.expand(z.shape[:-1])


def _score(distribution: Distribution, value: Tensor) -> Tensor:
    return exactly(distribution.log_prob(value))


def _sentence_log_prob(model: Sites, i: int, caches: dict[int, Any]) -> Tensor:
    """log p(x_i | x_<i, z_t, z_1..i)"""
    *_, last = model.values()
    likelihood, x = last["fn"], last["value"]
    if list(model)[:-1] == ["z_t", "z"]:
        if isinstance(likelihood, Tokens):
            return exactly(likelihood.sentence_log_prob(x, i, caches))
        if (each := by_sentence(likelihood, x)) is not None:
            return _score(each, x)[..., i]
    raise InputError('SMC cannot score this model a sentence at a time. Use the estimator "is".')


def _systematic(log_weights: Tensor) -> Tensor:
    """Ancestors, [particles, documents]. Each has its expected number of children, to within 1."""
    particles, documents = log_weights.shape
    offsets = torch.rand(documents, 1, dtype=torch.float64, device="cpu")
    points = (torch.arange(particles, device="cpu") + offsets) / particles
    edges = log_weights.softmax(0).cumsum(0).T.contiguous()
    return torch.searchsorted(edges, points, right=True).clamp(max=particles - 1).T
