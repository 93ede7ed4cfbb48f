"""Run a model or a guide, and read its sample sites and their plates."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, MaskedDistribution, Unit
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_models.distributions.forms import conditioned
from ppl_models.distributions.masked import innermost
from ppl_models.errors import InputError

Program = Callable[..., Any]  # a model or a guide: any callable of one batch
Guide = Any
Site = dict[str, Any]
Sites = dict[str, Site]  # by name, in the order in which they were sampled

DOCUMENTS = "documents"  # the plate of this name is always that of the documents
PARTICLES = "num_particles_vectorized"  # the name that Pyro's objectives give their outer plate
MOST_PLATES = 5  # with that of the particles. Enumerated values lie to the left of these dimensions
NO_PLATE = SimpleNamespace(name=None, size=1, full_size=1)  # the batch counts as one document


def no_guide(*_: object) -> None:
    """The guide of a model with no latents."""


def is_derived(site: Site) -> bool:
    """Whether it only records a value, as `pyro.deterministic` and a reparameterised site do."""
    distribution = site["fn"]
    if not (site["is_observed"] and isinstance(distribution, MaskedDistribution)):
        return False
    return isinstance(innermost(distribution), Delta)


def sample_sites(trace: Trace) -> Sites:
    """Without plates and `pyro.deterministic`, which have no density."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and not (site_is_subsample(site) or is_derived(site))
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


def is_in(plate: Any, site: Site) -> bool:
    """With no plate, every site counts as the one document's."""
    return plate.name is None or any(each.name == plate.name for each in site["cond_indep_stack"])


def refuse_subsampling(plate: Any, sites: Sites) -> None:
    """Within a document. The exponential of an unbiased log-density is too high."""
    for site in sites.values():
        for frame in plates_of(site) if is_in(plate, site) else ():
            if frame.name != plate.name and frame.size != frame.full_size:
                raise InputError(
                    f'The plate "{frame.name}" takes a subsample of each document, and a '
                    "likelihood needs all of it. Subsample only in training."
                )


def is_factor(site: Site) -> bool:
    return isinstance(site["fn"], Unit)


def documents_plate(sites: Sites) -> Any:
    """The frame named "documents", or else the outermost around the last observed site, or None.

    Its `size` counts the batch's documents, even if the plate was given none.
    """
    named = (each for site in sites.values() for each in plates_of(site) if each.name == DOCUMENTS)
    observed = [site for site in sites.values() if site["is_observed"]] or [*sites.values()]
    ranked = sorted(observed, key=lambda site: not is_factor(site))  # a factor counts least
    outermost = (each for site in reversed(ranked) for each in plates_of(site))
    plate = next(named, None) or next(outermost, None)
    if plate is None or plate.size != -1:
        return plate
    shapes = (batch_shape_of(site) for site in sites.values() if is_in(plate, site))
    sizes = [shape[plate.dim] for shape in shapes if len(shape) >= -plate.dim]
    return plate._replace(size=max(sizes, default=1))


def batch_shape_of(site: Site) -> torch.Size:
    """That of its log-density."""
    distribution, value = site["fn"], site["value"]
    own = value.shape[: value.dim() - len(distribution.event_shape)]
    return torch.broadcast_shapes(own, distribution.batch_shape)


def documents_dim(site: Site, plate: Any) -> int:
    """Where the documents lie in the value of a site in their plate, counted from the right."""
    return plate.dim - len(site["fn"].event_shape)


def is_flat(sites: Sites) -> bool:
    """Whether each site has at most one plate, on the right, so particles can lie beside it."""
    return all(each.dim == -1 for site in sites.values() for each in plates_of(site))


def as_particles(draws: Tensor, site: Site, depth: int = 1) -> Tensor:
    """Draws of a site, with their own dimension to the left of the `depth` that plates take."""
    missing = depth + len(site["fn"].event_shape) - (draws.dim() - 1)
    return draws.reshape(len(draws), *[1] * missing, *draws.shape[1:])


def draws_of(
    program: Program,
    batch: Any,
    count: int,
    vectorized: bool,
    given: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Of each latent that is not `given`, as [count, *the shape of one]."""
    if not vectorized:
        runs = [latents_of(run_sites(program, batch, given=given)) for _ in range(count)]
        return {name: torch.stack([run[name]["value"] for run in runs]) for name in runs[0]}
    sites = latents_of(run_sites(program, batch, count, given))
    return {name: without_particles(site, site["value"]) for name, site in sites.items()}


def corpus_draws(
    guide: Guide, batch: Any, names: Sequence[str], count: int, vectorized: bool
) -> dict[str, Tensor]:
    """`draws_of` for these latents of the corpus. With none, the guide does not run."""
    drawn = draws_of(guide, batch, count, vectorized) if names else {}
    return {name: drawn[name] for name in names}


def without_particles(site: Site, draws: Tensor) -> Tensor:
    """The inverse of `as_particles`, for a site from a flat run with particles."""
    return draws if plates_of(site) else draws.squeeze(1)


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


def log_density(sites: Sites, plate: Any = None) -> Tensor:
    """[..., documents]: of all these sites' values together. None may be enumerated."""
    plate = plate or documents_plate(sites) or NO_PLATE
    each = (
        per_document(scale_and_mask(s["fn"].log_prob(s["value"]), mask=s["mask"]), s, plate)
        for s in sites.values()
    )
    return sum(each, next(each))


def as_float64(values: Tensor) -> Tensor:
    """For sums: in float64, and so on the CPU, since MPS has none."""
    return values.cpu().double()


class Moments(NamedTuple):
    mean: Any
    scale: Any


@torch.no_grad()
def guide_moments(guide: Guide, batch: Any, draws: int, vectorized: bool) -> dict[str, Moments]:
    """By site, each in the shape of one draw.

    If the guide is `vectorized`, they are exact for a site that depends on no other and whose
    distribution knows its moments.
    """
    if vectorized:
        sites = latents_of(run_sites(guide, batch, draws))
        return {name: site_moments(site) for name, site in sites.items()}
    return {k: value_moments(each) for k, each in draws_of(guide, batch, draws, False).items()}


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
    centre = mean.mean(0)
    between = (mean - centre).square().sum(0) / (len(mean) - 1)  # torch's `var` is slower
    return Moments(centre, (variance.mean(0) + between).sqrt())


def value_moments(draws: Tensor) -> Moments:
    draws = draws if draws.is_floating_point() else draws.float()
    return Moments(draws.mean(0), draws.std(0))
