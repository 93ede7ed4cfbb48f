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
from ppl_models.infer.structure import structure_of
from ppl_models.infer.terms import scored_as_the_likelihood
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
    Sites,
    as_float64,
    is_flat,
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
    step, mask = _step_site(guide, batch)
    q = run_sites(guide, batch, particles)
    latents, mask = values_of(q), mask.cpu()
    latents[step] = latents[step].clone()
    p = run_sites(model, batch, particles, given=latents)
    log_weights = as_float64(torch.zeros(particles, len(mask), device="cpu"))
    # Paid at once, the ratio of the document's own latents would thin the particles out before any
    # sentence had spoken for them. Spread evenly, it is the same by the end.
    share = torch.zeros_like(log_weights)
    for name in (name for name in q if name != step):
        ratio = _score(p[name]["fn"], latents[name]) - _score(q[name]["fn"], latents[name])
        share += ratio / mask.sum(1)
    lowest = effective_size(log_weights)
    caches: dict[int, Any] = {}
    planning = OneSentence(mask.shape[1])

    for i in range(mask.shape[1]):
        z = latents[step]
        proposal, _, at = _around(q[step]["fn"], z, i)
        drawn = proposal.sample()
        z[..., i, :] = drawn[..., at, :]
        p = run_sites(planning(model), batch, particles, given=latents)
        log_ratio = _score_at(p[step], i) - _score(proposal, drawn)[..., at]
        gain = share + log_ratio + _sentence_log_prob(_others(p, q), i, caches)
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
            documents = torch.arange(len(mask), device=drawn.device)
            latents = {name: value[ancestors, documents] for name, value in latents.items()}
            planning.reorder(ancestors)
            for d, cache in caches.items():
                cache.reorder_cache(ancestors[:, d])
            q = run_sites(
                guide, batch, particles, given=latents
            )  # its steps may depend on the rest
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


def _step_site(guide: Guide, batch: Any) -> tuple[str, Tensor]:
    """The guide's last site, and which of its steps are no padding."""
    structure = structure_of(guide, batch)
    name = structure.names("latent")[-1]
    if structure.step_mask is not None:
        return name, structure.step_mask
    return name, torch.ones(structure.sites[name].shape[:2], dtype=torch.bool, device="cpu")


def _others(model: Sites, guide: Sites) -> Sites:
    return {name: site for name, site in model.items() if name not in guide}


def _obstacles(model: Program, guide: Guide, batch: Any) -> Iterator[str]:
    """Only the first is sure to be true, since each check relies on those before it."""
    forms = (
        "It takes a Padded, a MarkovChain, or a distribution that is independent across sentences"
    )
    q, structure = run_sites(guide, batch), structure_of(guide, batch)
    *earlier, step = q or [""]
    has_steps = step in q and len(q[step]["fn"].event_shape) == 2
    if not has_steps or not is_flat(q) or {*earlier} - {*structure.names("latent", "document")}:
        yield (
            f"this guide samples {', '.join(q)}, where SMC needs the latents of the whole document "
            "and then one site with a vector for each sentence"
        )
    given = values_of(q)
    p = run_sites(model, batch, given=given)
    for whose, site in (("guide", q[step]), ("model", p[step])):
        if by_sentence(site["fn"], site["value"]) is None:
            kind = type(site["fn"]).__name__
            yield f'this {whose} draws all sentences\' "{step}" together, from a {kind}. {forms}'
    for name in latents_of(p):
        yield f'this model also has the latent "{name}"'
    if (last := [name for name in p if name in q][-1]) != step:
        yield f'this model draws "{step}" before "{last}"'
    name, *more = scored_as_the_likelihood(_others(p, q))
    likelihood = p[name]["fn"]
    has_terms = not more and by_sentence(likelihood, p[name]["value"]) is not None
    if not (has_terms or isinstance(likelihood, PlannedLikelihood)):
        yield f'this model\'s "{name}" has no term for each sentence'
    # The first sentence must not depend on the latents that have yet to be drawn.
    later = torch.cat([given[step][:, :1], given[step][:, 1:] + 1], 1)
    other = run_sites(model, batch, given=given | {step: later})[name]
    if not torch.allclose(_first_sentence(p[name]), _first_sentence(other), atol=1e-4):
        yield f'in this model\'s "{name}", a sentence\'s plan depends on later sentences\' "{step}"'


def _first_sentence(site: Site) -> Tensor:
    """Numbers that change if its likelihood does. A decoder's plans save running the decoder."""
    if not isinstance(site["fn"], PlannedLikelihood):
        return _score_at(site, 0)
    return torch.zeros(()) if site["fn"].plans is None else site["fn"].plans[:, 0]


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
    each = each if each.batch_shape == shape else each.expand(shape)
    return each, own, i if own is value else 0


def _score_at(site: Site, i: int) -> Tensor:
    distribution, value, at = _around(site["fn"], site["value"], i)
    return _score(distribution, value)[..., at]


def _score(distribution: Distribution, value: Tensor) -> Tensor:
    with computing_as(widest_on(value.device)):
        return as_float64(distribution.log_prob(value))


def _sentence_log_prob(model: Sites, i: int, caches: dict[int, Any]) -> Tensor:
    """log p(x_i | x_<i, the latents up to sentence i), from the model's observed sites."""
    (name,) = scored_as_the_likelihood(model)
    likelihood, x = model[name]["fn"], model[name]["value"]
    if isinstance(likelihood, PlannedLikelihood):
        return as_float64(likelihood.sentence_log_prob(x, i, caches))
    return _score_at(model[name], i)
