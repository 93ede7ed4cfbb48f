"""log p(x) by sequential Monte Carlo, one sentence at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.forms import PlannedLikelihood, by_sentence
from ppl_models.errors import InputError
from ppl_models.infer.importance import effective_size, log_mean
from ppl_models.infer.mode import device_of
from ppl_models.infer.terms import scored_as_the_likelihood
from ppl_models.infer.traces import (
    Guide,
    Program,
    Sites,
    as_float64,
    latents_of,
    run_sites,
    values_of,
)
from ppl_models.seeding import seeded


@torch.no_grad()
def smc(
    model: Program, guide: Guide, batch: Any, particles: int, threshold: float = 0.5
) -> tuple[Tensor, Tensor]:
    """Each document's estimate of log p(x), and its lowest effective sample size on the way.

    Particles are resampled when that size falls under the share `threshold` of their number.
    """
    q = run_sites(guide, batch, particles)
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


def require_sequential(model: Program, guide: Guide, batch: Any, vectorized: bool) -> None:
    """Refuse, by the name of the site, a pair that cannot be run one sentence at a time."""
    with seeded(0, device_of(model, guide)):
        cause = next(_obstacles(model, guide, batch), None)
    if cause or not vectorized:
        raise InputError(
            f"SMC draws one sentence at a time, and {cause or 'this model takes no particles'}. "
            'Use the estimator "is".'
        )


def _obstacles(model: Program, guide: Guide, batch: Any) -> Iterator[str]:
    forms = (
        "It takes a Padded, a MarkovChain, or a distribution that is independent across sentences"
    )
    q = run_sites(guide, batch)
    if list(q) != ["z_t", "z"] or not hasattr(batch, "sentence_mask"):
        yield f"this guide samples {', '.join(q)}, where SMC needs z_t and then z"
    given = values_of(q)
    p = run_sites(model, batch, given=given)
    for whose, site in (("guide", q["z"]), ("model", p["z"])):
        if by_sentence(site["fn"], site["value"]) is None:
            kind = type(site["fn"]).__name__
            yield f'this {whose} draws all sentences\' "z" together, from a {kind}. {forms}'
    for name in latents_of(p):
        yield f'this model also has the latent "{name}"'
    if [name for name in p if name in q] != list(q):
        yield 'this model draws "z" before "z_t"'
    name, *more = scored_as_the_likelihood({k: site for k, site in p.items() if k not in q})
    likelihood = p[name]["fn"]
    if not isinstance(likelihood, PlannedLikelihood):
        if more or by_sentence(likelihood, p[name]["value"]) is None:
            yield f'this model\'s "{name}" has no term for each sentence'
        return
    # The first sentence's plan must not depend on the z_i that have yet to be drawn.
    later = torch.cat([given["z"][:, :1], given["z"][:, 1:] + 1], 1)
    other = run_sites(model, batch, given=given | {"z": later})[name]["fn"].plans
    plans = likelihood.plans
    if plans is not None and not torch.allclose(other[:, 0], plans[:, 0], atol=1e-4):
        yield f'in this model\'s "{name}", a sentence\'s plan depends on later sentences\' "z"'


def _each(sites: Sites, z: Tensor) -> Distribution:
    each: Any = by_sentence(sites["z"]["fn"], z)
    return each if each.batch_shape == z.shape[:-1] else each.expand(z.shape[:-1])


def _score(distribution: Distribution, value: Tensor) -> Tensor:
    return as_float64(distribution.log_prob(value))


def _sentence_log_prob(model: Sites, i: int, caches: dict[int, Any]) -> Tensor:
    """log p(x_i | x_<i, z_t, z_1..i)"""
    (name,) = scored_as_the_likelihood(
        {k: site for k, site in model.items() if k not in ("z_t", "z")}
    )
    likelihood, x = model[name]["fn"], model[name]["value"]
    if isinstance(likelihood, PlannedLikelihood):
        return as_float64(likelihood.sentence_log_prob(x, i, caches))
    each: Any = by_sentence(likelihood, x)
    return _score(each, x)[..., i]


def _systematic(log_weights: Tensor) -> Tensor:
    """Ancestors, [particles, documents]. Each has its expected number of children, to within 1."""
    particles, documents = log_weights.shape
    offsets = torch.rand(documents, 1, dtype=torch.float64, device="cpu")
    points = (torch.arange(particles, device="cpu") + offsets) / particles
    edges = log_weights.softmax(0).cumsum(0).T.contiguous()
    return torch.searchsorted(edges, points, right=True).clamp(max=particles - 1).T
