"""Run a model or a guide, and read its sample sites."""

from collections.abc import Mapping
from typing import Any

import pyro
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

Guide = Any  # any callable of one batch
Site = dict[str, Any]
Sites = dict[str, Site]  # by name, in the order in which they were sampled

PARTICLES = "particles"


def no_guide(batch: object) -> None:
    """The guide of a model with no latents."""


def sample_sites(trace: Trace) -> Sites:
    """Without plates and `pyro.deterministic`, which have no density."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not (site_is_subsample(site) or site["infer"].get("_deterministic"))
    }


def run_sites(
    program: Any,
    batch: Any,
    particles: int | None = None,
    given: Mapping[str, Tensor] | None = None,
) -> Sites:
    """Nothing is scored, so no decoder runs. With `particles`, each site has that many draws."""
    if given:
        program = pyro.condition(program, dict(given))
    if particles is not None:
        program = pyro.plate(PARTICLES, particles, dim=-2)(program)
    return sample_sites(pyro.poutine.trace(program).get_trace(batch))


def values_of(sites: Sites) -> dict[str, Tensor]:
    return {name: site["value"] for name, site in sites.items()}


def latents_of(sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if not site["is_observed"]}


def log_density(sites: Sites) -> Tensor:
    """[..., documents]: of all these sites' values together."""
    first, *others = (site["fn"].log_prob(site["value"]) for site in sites.values())
    return sum(others, first)


def exactly(values: Tensor) -> Tensor:
    """For sums: in float64, and so on the CPU, since MPS has none."""
    return values.cpu().double()
