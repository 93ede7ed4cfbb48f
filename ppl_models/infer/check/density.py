"""Does a guide score what it draws, with finite numbers and a gradient for every weight?"""

from collections.abc import Collection, Iterator
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.support import REAL, support_of
from ppl_models.infer.check.faults import Fault
from ppl_models.infer.masks import element_mask
from ppl_models.infer.traces import (
    Guide,
    Site,
    Sites,
    latents_of,
    log_density,
    run_sites,
    sample_sites,
)

_DRAWS = 96
_STANDARD_ERRORS = 6
_NAN_FIX = (
    "Look for a scale that is not positive, or a division by zero, also at padding: NaN there "
    "reaches the gradients through any mask."
)


def differ(one: Tensor, other: Tensor, sites: Collection[Site]) -> bool:
    """Whether two log-densities of these sites' values differ by more than rounding."""
    elements = sum(site["fn"].event_shape.numel() for site in sites)
    excess = (one - other).abs() - 1e-3 * elements**0.5 - 1e-5 * other.abs()
    if not (excess > 0).any():
        return False
    # A very narrow density magnifies the last digits of its mean.
    magnified = sum((_gradient(site) * site["value"]).abs().sum() for site in sites) / one.numel()
    return bool((excess > 2e-6 * magnified).any())


def _gradient(site: Site) -> Tensor:
    """The gradient of the site's log-density in its value."""
    z = site["value"].detach().clone()
    with torch.enable_grad():
        log_q = site["fn"].log_prob(z.requires_grad_(z.is_floating_point()))
        if not (z.requires_grad and log_q.requires_grad):
            return torch.zeros_like(z)
        return torch.autograd.grad(log_q.sum(), z, materialize_grads=True)[0]


@torch.no_grad()
def nan_faults(q: Sites) -> Iterator[Fault]:
    for name, site in q.items():
        if not (site["value"].isfinite().all() and log_density({name: site}).isfinite().all()):
            yield Fault(
                "nan", f'The guide\'s "{name}" or its density is NaN or infinite. {_NAN_FIX}'
            )
            return  # later sites may only have caught it from this one


@torch.no_grad()
def inverse_faults(guide: Guide, batch: Any) -> Iterator[Fault]:
    for name, site in run_sites(guide, batch).items():
        try:
            site["fn"].log_prob(site["value"].clone())
        except (KeyError, NotImplementedError):  # as from Pyro's planar and radial flows
            yield Fault(
                "inverse",
                f'The guide can score only its own latest draw of "{name}". It will train and '
                "score, but its density and what that depends on could not be checked.",
            )


def rsample_faults(q: Sites) -> Iterator[Fault]:
    for name, site in latents_of(q).items():
        if not (site["fn"].has_rsample or site["infer"].get("enumerate")):
            yield Fault(
                "rsample",
                f'The guide\'s "{name}" has no reparameterised sample, so no gradient passes '
                "through its draws. Use a distribution with rsample, or train with Trace_ELBO. "
                "If it is discrete, leave it out and have the model enumerate it.",
            )


@torch.no_grad()
def rescoring_faults(sites: Sites, whose: str) -> Iterator[Fault]:
    for name, site in sites.items():
        distribution, value = site["fn"], site["value"]
        first = distribution.log_prob(value)
        again = (
            _step_by_step(distribution, value)
            if isinstance(distribution, MarkovChain)
            else distribution.log_prob(value)
        )
        if differ(first, again, [site]):
            yield Fault(
                "density",
                f'The density of the {whose} "{name}" changes between sampling and scoring. Take '
                "dropout, noise and state out of the distribution, or out of the chain's step, "
                "which must treat every document and sentence alike and alone.",
            )


def _step_by_step(chain: MarkovChain, value: Tensor) -> Tensor:
    """Its log_prob, with `step` called as in sampling."""
    previous, steps = chain.start.expand_as(value[..., 0, :]), []
    for context, z_i in zip(chain.context.unbind(-2), value.unbind(-2), strict=True):
        steps.append(chain.step(previous, context).log_prob(z_i))
        previous = z_i
    padding = torch.distributions.Normal(0.0, 1.0).log_prob(value).sum(-1)
    return torch.where(chain.sentence_mask, torch.stack(steps, -1), padding).sum(-1)


def stein_faults(guide: Guide, batch: Any) -> Iterator[Fault]:
    """Are the draws from the density that scores them?

    If so, (z - c) . grad log q(z) averages to minus the number of dimensions, for any c that is
    independent of z: here, another draw.
    """
    with torch.no_grad():
        q = run_sites(guide, batch, _DRAWS)
    for name, site in latents_of(q).items():
        if support_of(site["fn"], site["value"]) == REAL and _fails_stein(site):
            yield Fault(
                "density",
                f'The guide draws "{name}" from one density and scores it by another. Make its '
                "distribution's rsample and log_prob agree.",
            )


def _fails_stein(site: Site) -> bool:
    z, gradient = site["value"], _gradient(site)
    if not gradient.any():  # its log_prob is not differentiable, so this cannot tell
        return False
    each = torch.where(element_mask(site), (z - z.roll(1, 0)) * gradient + 1, 0)
    excess = each.flatten(1).sum(1)
    return bool(excess.mean().abs() > _STANDARD_ERRORS * excess.std() / len(excess) ** 0.5)


def gradient_faults(guide: Guide, batch: Any) -> Iterator[Fault]:
    trace = pyro.poutine.trace(guide).get_trace(batch)
    if isinstance(guide, nn.Module):
        named = dict(guide.named_parameters())
    else:
        named = {name: trace.nodes[name]["value"].unconstrained() for name in trace.param_nodes}
    named = {name: weight for name, weight in named.items() if weight.requires_grad}
    sites = sample_sites(trace)
    # An objective depends on the guide through its density and its draws, and so does this.
    total: Any = sum(site["fn"].log_prob(site["value"]).sum() for site in sites.values()) + sum(
        site["value"].sum() for site in sites.values()
    )
    gradients: dict[str, Any] = dict.fromkeys(named)
    if named and torch.as_tensor(total).requires_grad:
        found = torch.autograd.grad(total, list(named.values()), allow_unused=True)
        gradients = dict(zip(named, found, strict=True))
    reached = {name: each for name, each in gradients.items() if each is not None}
    if broken := [name for name, each in reached.items() if not each.isfinite().all()]:
        yield Fault("nan", f"The gradient of {_some(broken)} is NaN or infinite. {_NAN_FIX}")
    # A guide need not use all that one of our encoders offers.
    in_use = tuple(each for each in _encoders(guide) if any(n.startswith(each) for n in reached))
    if idle := [name for name in named if name not in reached and not name.startswith(in_use)]:
        yield Fault(
            "gradient",
            f"No gradient reaches {_some(idle)}. Use it in a site's distribution, with no detach "
            "or no_grad on the way. Or remove it, or freeze it with requires_grad_(False).",
        )


def _encoders(guide: Guide) -> list[str]:
    parts = guide.named_modules() if isinstance(guide, nn.Module) else []
    return [f"{name}." for name, part in parts if getattr(part, "may_be_partly_used", False)]


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
