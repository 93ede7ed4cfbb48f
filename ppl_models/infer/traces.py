"""Run a model or a guide, and read its sample sites and their plates."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_models.distributions.forms import conditioned
from ppl_models.errors import InputError

Program = Callable[..., Any]  # a model or a guide: any callable of one batch
Guide = Any
Site = dict[str, Any]
Sites = dict[str, Site]  # by name, in the order in which they were sampled

PARTICLES = "num_particles_vectorized"  # the name that Pyro's objectives give their outer plate
MOST_PLATES = 5  # with that of the particles. Enumerated values lie to the left of these dimensions


def no_guide(*_: object) -> None:
    """The guide of a model with no latents."""


def sample_sites(trace: Trace) -> Sites:
    """Without plates and `pyro.deterministic`, which have no density."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not (site_is_subsample(site) or site["infer"].get("_deterministic"))
    }


def in_particles(program: Program, particles: int | None) -> Program:
    """The program in an outer plate of this size. With None it stays as it is."""
    return program if particles is None else pyro.plate(PARTICLES, particles, dim=-2)(program)


def enumerating(model: Program) -> Program:
    """The model, where each site that asks to be enumerated takes all of its values at once."""
    return poutine.enum(model, first_available_dim=-1 - MOST_PLATES)


def run_trace(
    program: Program,
    batch: Any,
    particles: int | None = None,
    given: Mapping[str, Tensor] | None = None,
) -> Trace:
    """Nothing is scored, so no decoder runs. With `particles`, each site has that many draws."""
    if given:
        program = pyro.condition(program, dict(given))
    try:
        return poutine.trace(in_particles(program, particles)).get_trace(batch)
    except InputError as error:  # Pyro has added a table of shapes, which is of no use here
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise


def run_sites(
    program: Program,
    batch: Any,
    particles: int | None = None,
    given: Mapping[str, Tensor] | None = None,
) -> Sites:
    """The sample sites of `run_trace`. Those that are `given` count as observed."""
    return sample_sites(run_trace(program, batch, particles, given))


def values_of(sites: Sites) -> dict[str, Tensor]:
    return {name: site["value"] for name, site in sites.items()}


def latents_of(sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if not site["is_observed"]}


def asks_for_enumeration(site: Site) -> bool:
    return site["infer"].get("enumerate") == "parallel" and not site["is_observed"]


def plates_of(site: Site) -> list[Any]:
    """Its plates' frames, from the outermost in, without that of the particles."""
    return [each for each in site["cond_indep_stack"] if each.vectorized and each.name != PARTICLES]


def documents_plate(sites: Sites) -> Any:
    """The frame named "documents", or else the outermost around the last observed site, or None."""
    named = (
        each for site in sites.values() for each in plates_of(site) if each.name == "documents"
    )
    observed = [site for site in sites.values() if site["is_observed"]] or [*sites.values()]
    outermost = (each for site in reversed(observed) for each in plates_of(site))
    return next(named, None) or next(outermost, None)


def is_flat(sites: Sites) -> bool:
    """Whether each site has one plate alone, on the right, so that particles can lie beside it."""
    return all([each.dim for each in plates_of(site)] == [-1] for site in sites.values())


def per_document(values: Tensor, site: Site, plate: Any) -> Tensor:
    """A site's log-densities as [documents], or as [particles, documents].

    A site outside the documents' plate is shared out evenly between them.
    """
    frames = [each for each in site["cond_indep_stack"] if each.name in (PARTICLES, plate.name)]
    kept = {each.dim for each in frames}
    if others := [dim for dim in range(-values.dim(), 0) if dim not in kept]:
        values = values.sum(others)
    if any(each.name == plate.name for each in frames):
        return values
    return (values / plate.size).unsqueeze(-1).expand(*values.shape, plate.size)


def log_density(sites: Sites) -> Tensor:
    """[..., documents]: of all these sites' values together. None may be enumerated."""
    plate = documents_plate(sites)
    each = (per_document(s["fn"].log_prob(s["value"]), s, plate) for s in sites.values())
    return sum(each, next(each))


def as_float64(values: Tensor) -> Tensor:
    """For sums: in float64, and so on the CPU, since MPS has none."""
    return values.cpu().double()


class Moments(NamedTuple):
    mean: Any
    scale: Any


@torch.no_grad()
def guide_moments(guide: Guide, batch: Any, draws: int) -> dict[str, Moments]:
    """By site, each in the shape of one draw.

    They are exact for a site that depends on no other and whose distribution knows its moments.
    """
    with torch.random.fork_rng([]):  # so that looking does not move the CPU's stream
        sites = run_sites(guide, batch)
    if is_flat(sites):
        return {name: site_moments(site) for name, site in run_sites(guide, batch, draws).items()}
    drawn = [values_of(run_sites(guide, batch)) for _ in range(draws)]
    return {name: value_moments(torch.stack([each[name] for each in drawn])) for name in sites}


def site_moments(site: Site) -> Moments:
    """Of a site whose value has several draws, in its first dimension."""
    distribution = conditioned(site["fn"], site["value"])
    try:
        mean, variance = distribution.mean, distribution.variance
    except NotImplementedError:
        return value_moments(site["value"])
    if mean.isnan().any():  # as for a Categorical
        return value_moments(site["value"])
    # The law of total variance, over the draws of whatever the site depends on.
    return Moments(mean.mean(0), (variance.mean(0) + mean.var(0)).sqrt())


def value_moments(draws: Tensor) -> Moments:
    draws = draws if draws.is_floating_point() else draws.float()
    return Moments(draws.mean(0), draws.std(0))
