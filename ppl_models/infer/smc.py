"""log p(x) by sequential Monte Carlo, one sentence at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.forms import PlannedLikelihood, as_normal, by_sentence
from ppl_models.errors import InputError
from ppl_models.infer.float64 import computing_as, widest_on
from ppl_models.infer.importance import effective_size, log_mean, resampled
from ppl_models.infer.mode import device_of
from ppl_models.infer.recurrence import OneSentence
from ppl_models.infer.terms import scored_as_the_likelihood
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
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
    latents["z"] = latents["z"].clone()
    p = run_sites(model, batch, particles, given=latents)
    # Paid at once, z_t's ratio would thin the particles out before any sentence had spoken for
    # them. Spread evenly, it is the same by the end.
    share = (_score(p["z_t"]["fn"], latents["z_t"]) - _score(q["z_t"]["fn"], latents["z_t"])) / (
        mask.sum(1)
    )
    log_weights = torch.zeros_like(share)  # [particles, documents]
    lowest = effective_size(log_weights)
    caches: dict[int, Any] = {}
    planning = OneSentence(mask.shape[1])

    for i in range(mask.shape[1]):
        z = latents["z"]
        proposal, _, at = _around(q["z"]["fn"], z, i)
        drawn = proposal.sample()
        z[..., i, :] = drawn[..., at, :]
        p = run_sites(planning(model), batch, particles, given=latents)
        log_ratio = _score_at(p["z"], i) - _score(proposal, drawn)[..., at]
        gain = share + log_ratio + _sentence_log_prob(p, i, caches)
        log_weights = log_weights + torch.where(mask[:, i], gain, 0)

        size = effective_size(log_weights)
        lowest = torch.minimum(lowest, size)
        due = (size < threshold * particles) & mask[:, i + 1 :].any(1)
        if due.any():
            ancestors = torch.where(
                due,
                resampled(log_weights, particles),
                torch.arange(particles, device="cpu")[:, None],
            )
            # The survivors all get the mean weight, so that it goes on estimating p(x).
            log_weights = torch.where(due, log_mean(log_weights), log_weights)
            share = share.gather(0, ancestors)
            ancestors = ancestors.to(drawn.device)
            documents = torch.arange(len(batch), device=drawn.device)
            latents = {name: value[ancestors, documents] for name, value in latents.items()}
            planning.reorder(ancestors)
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


def _around(distribution: Any, value: Tensor, i: int) -> tuple[Distribution, Tensor, int]:
    """The distribution of some sentences given those before them, their values, and i's place.

    Where the distribution's form allows, that is sentence i alone.
    """
    own = value[..., i : i + 1, :]
    each: Any = None if type(distribution) is MarkovChain else by_sentence(distribution, value)
    if each is None:
        previous = value[..., i - 1 : i, :] if i else distribution.start.unsqueeze(-2)
        each = distribution.step(previous.expand_as(own), distribution.context[..., i : i + 1, :])
    elif (normal := as_normal(each, value)) is not None:
        parts = (part[..., i : i + 1, :] for part in (normal.loc, normal.scale))
        each = Normal(*parts).to_event(1)
    else:
        own = value
    shape = torch.broadcast_shapes(each.batch_shape, own.shape[:-1])
    return each if each.batch_shape == shape else each.expand(shape), own, i * (own is value)


def _score_at(site: Site, i: int) -> Tensor:
    distribution, value, at = _around(site["fn"], site["value"], i)
    return _score(distribution, value)[..., at]


def _score(distribution: Distribution, value: Tensor) -> Tensor:
    with computing_as(widest_on(value.device)):
        return as_float64(distribution.log_prob(value))


def _sentence_log_prob(model: Sites, i: int, caches: dict[int, Any]) -> Tensor:
    """log p(x_i | x_<i, z_t, z_1..i)"""
    (name,) = scored_as_the_likelihood(
        {k: site for k, site in model.items() if k not in ("z_t", "z")}
    )
    likelihood, x = model[name]["fn"], model[name]["value"]
    if isinstance(likelihood, PlannedLikelihood):
        return as_float64(likelihood.sentence_log_prob(x, i, caches))
    return _score_at(model[name], i)
