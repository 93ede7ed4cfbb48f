"""Which of a model's other observed sites its text is conditional on."""

from typing import Any

import torch
from torch import Tensor

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.infer.terms import TEXT
from ppl_models.infer.traces import (
    Program,
    Site,
    Sites,
    is_factor,
    latents_of,
    run_sites,
    values_of,
)

_TRIES = 16  # draws of a site, to find values other than the observed one


def observed_beside_the_text(sites: Sites) -> list[str]:
    """Such as a label. A `pyro.factor` is not among them."""
    others = (name for name, site in sites.items() if site["is_observed"] and name != TEXT)
    return [name for name in others if TEXT in sites and not is_factor(sites[name])]


@torch.no_grad()
def conditioning_sites(model: Program, batch: Any) -> list[str]:
    """Those on whose value the latents or the text depend, so that a score is of p(x | them)."""
    sites = run_sites(model, batch)
    latents = values_of(latents_of(sites))

    def matters(name: str) -> bool:
        observed, distribution = sites[name]["value"], sites[name]["fn"]
        if distribution.has_enumerate_support:  # a draw would miss the unlikely values
            others = [each.to(observed) for each in distribution.enumerate_support()[:_TRIES]]
        else:
            others = [distribution.sample().to(observed) for _ in range(_TRIES)]
        changed = (run_sites(model, batch, given=latents | {name: each}) for each in others)
        return any(states_another_text(sites, each, latents) for each in changed)

    return list(filter(matters, observed_beside_the_text(sites)))


def states_another_text(one: Sites, other: Sites, latents: dict[str, Tensor]) -> bool:
    """Whether two runs at these latents differ in their prior, or in the text's likelihood."""

    def numbers(site: Site) -> Tensor:
        if isinstance(site["fn"], PlannedLikelihood):  # which saves running the decoder
            return torch.zeros(()) if site["fn"].plans is None else site["fn"].plans
        return site["fn"].log_prob(site["value"])

    return not all(
        torch.allclose(numbers(one[name]), numbers(other[name])) for name in (*latents, TEXT)
    )
