"""Does a guide sample the model's sites, with their shapes, plates and supports?"""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.distributions.support import POINT, support_of
from ppl_models.errors import first_line
from ppl_models.infer.check.faults import Fault, GuideError
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
    Sites,
    asks_for_enumeration,
    documents_plate,
    is_flat,
    latents_of,
    plates_of,
    run_sites,
    values_of,
)

_PARTICLES = 11  # unlikely to be any other size, which would hide a fault
_LIBRARIES = {"torch", "pyro", "ppl_models"}


def model_faults(model: Program, batch: Any) -> Iterator[Fault]:
    """Is each site in the documents' plate, with a shape that its plates explain?"""
    sites = run_sites(model, batch)
    plate = documents_plate(sites)
    if not any(site["is_observed"] for site in sites.values()):
        yield Fault("missing", "The model observes nothing. Give its data to pyro.sample as obs=.")
    for name, site in sites.items():
        frames = plates_of(site)
        if plate is None or plate.name not in [each.name for each in frames]:
            shared = "A latent that all documents share is not supported: make it an nn.Parameter."
            yield Fault(
                "plate",
                f"The model's \"{name}\" is outside the documents' plate. Sample it inside "
                f'pyro.plate("documents", len(batch)).'
                + (f" {shared}" if not site["is_observed"] else ""),
            )
            continue
        value = site["value"].shape[: site["value"].dim() - len(site["fn"].event_shape)]
        dims = {each.dim for each in frames}
        for shape in (site["fn"].batch_shape, value):
            if any(shape[dim] > 1 and dim not in dims for dim in range(-len(shape), 0)):
                yield Fault(
                    "shape",
                    f'The model\'s "{name}" has the batch shape {[*shape]}, which its plates '
                    "do not "
                    "explain. Declare a document's own dimensions with .to_event.",
                )
                break


def site_faults(model: Program, guide: Guide, batch: Any) -> Iterator[Fault]:
    prior = latents_of(run_sites(model, batch))
    try:
        q = run_sites(guide, batch)
    except ValueError as error:
        if found := re.search(r"Shape mismatch inside plate\(.*\) at site (\S+)", str(error)):
            raise GuideError([_misfit(found[1], prior.get(found[1]), first_line(error))]) from None
        raise
    except (RuntimeError, IndexError, TypeError) as error:
        raise GuideError([_crash(error)]) from error
    for name, site in prior.items():
        if q[name]["is_observed"] if name in q else not asks_for_enumeration(site):
            sum_out = ' Or have the model sum it out, with infer={"enumerate": "parallel"}.'
            yield Fault(
                "missing",
                f'The guide does not sample "{name}". Add pyro.sample("{name}", ...), with no obs, '
                f"and an event shape of {list(site['fn'].event_shape)}."
                + sum_out
                * site["fn"].has_enumerate_support,
            )
    derived = _derived(q)
    for name, site in q.items():
        if name in prior:
            yield from _compare(name, site, prior[name], is_derived=name in derived)
        elif not (derived and site["infer"].get("is_auxiliary")):
            yield Fault(
                "extra",
                f'The guide has a site "{name}" that is no latent of the model, which has '
                f"{', '.join(prior)}. Rename or remove it: it would change the bound.",
            )


def sharing_faults(model: Any, guide: Guide) -> Iterator[Fault]:
    modules = [each for each in (model, guide) if isinstance(each, nn.Module)]
    if len(modules) == 2 and set(model.parameters()) & set(guide.parameters()):
        yield Fault(
            "gradient",
            "The guide shares parameters with the model. Have it read what it needs from the "
            "model in __init__, or subclass EncoderGuide, which holds the model unregistered.",
        )


def _crash(error: Exception) -> Fault:
    frames = traceback.extract_tb(error.__cause__.__traceback__ if error.__cause__ else None)
    frames = frames or traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not {*Path(each.filename).parts} & _LIBRARIES]
    where = f" in line {own[-1].lineno} of {own[-1].filename}" if own else ""
    fix = (
        "Take its distributions from pyro.distributions, not from torch's."
        if "object is not callable" in str(error)
        else "Check the shapes. A document's latent is [documents, dim], so it needs unsqueeze(-2) "
        "to meet those of the sentences, which are [documents, sentences, dim]."
    )
    return Fault("shape", f"The guide fails{where} ({first_line(error)}). {fix}")


def particle_faults(guide: Guide, batch: Any) -> Iterator[Fault]:
    """Scoring draws many particles at once, in an outer plate."""
    fix = (
        "Scoring draws several at once, so a sampled value has one more dimension on its left. "
        "Index with ... and negative dimensions, and join tensors with MarkovChain.join."
    )
    single = run_sites(guide, batch)
    try:
        several = run_sites(guide, batch, _PARTICLES)
    except (RuntimeError, ValueError, IndexError) as error:
        yield Fault("shape", f"The guide fails with particles ({first_line(error)}). {fix}")
        return
    for name, site in latents_of(single).items():
        wanted, got = [_PARTICLES, *site["value"].shape], list(several[name]["value"].shape)
        if got != wanted and not site["infer"].get("is_auxiliary"):
            yield Fault("shape", f'With particles, "{name}" has shape {got}, not {wanted}. {fix}')


@torch.no_grad()
def takes_particles(model: Program, guide: Guide, batch: Any) -> bool:
    """Whether the model gives each of several particles at once what it gives that one alone.

    If it does not broadcast, the particles are simply taken one at a time.
    """
    if not (is_flat(run_sites(model, batch)) and is_flat(run_sites(guide, batch))):
        return False
    try:
        together = run_sites(model, batch, 2, values_of(run_sites(guide, batch, 2)))
        names = [*latents_of(run_sites(model, batch))]
        for at in range(2):
            alone = run_sites(
                model, batch, given={name: together[name]["value"][at] for name in names}
            )
            if not is_particle(together, at, alone):
                return False
    except (RuntimeError, ValueError, IndexError):
        return False
    return True


def is_particle(together: Sites, at: int, alone: Sites) -> bool:
    """Whether a run of several particles has, at this place, what the run of one has."""
    for name, site in alone.items():
        ours, theirs = _outcome(together[name]), _outcome(site)
        ours = ours[at] if ours.dim() > theirs.dim() else ours
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-3, 1e-3):
            return False
    return True


def _outcome(site: Site) -> Tensor:
    """What its density depends on, without the cost of a decoder."""
    if isinstance(site["fn"], PlannedLikelihood):
        return site["value"].float() if site["fn"].plans is None else site["fn"].plans
    return site["fn"].log_prob(site["value"])


def _compare(name: str, site: Site, prior: Site, is_derived: bool) -> Iterator[Fault]:
    plates, wanted = ([frame.name for frame in each["cond_indep_stack"]] for each in (site, prior))
    if plates != wanted:
        where = f"in the plate {', '.join(plates)}" if plates else "outside any plate"
        yield Fault(
            "plate",
            f'The guide samples "{name}" {where}. Sample it inside '
            f'pyro.plate("{wanted[0]}", len(batch)), as the model does.',
        )
    elif [each.size for each in plates_of(site)] != [each.size for each in plates_of(prior)]:
        yield Fault("plate", f'The plate around "{name}" must have the size len(batch).')
    shape, event = (list(each) for each in (site["fn"].batch_shape, site["fn"].event_shape))
    if event != list(prior["fn"].event_shape) or len(shape) > max(1, len(prior["fn"].batch_shape)):
        yield _misfit(name, prior, f"batch shape {shape} and event shape {event}")
        return
    ours, theirs = (support_of(each["fn"], each["value"]) for each in (site, prior))
    if ours != theirs and not is_derived:
        yield Fault(
            "support",
            f"The support of the guide's \"{name}\" is {ours}, and the prior's is {theirs}. The "
            "likelihood would be wrong. Use a distribution with the prior's support.",
        )


def _misfit(name: str, prior: Site | None, found: str) -> Fault:
    if prior is None:
        return Fault("extra", f'The guide has a site "{name}" that the model lacks. Remove it.')
    batch, event = list(prior["fn"].batch_shape), list(prior["fn"].event_shape)
    wrap = " For a distribution over each sentence, use Padded." if len(event) == 2 else ""
    return Fault(
        "shape",
        f"The guide's \"{name}\" has the wrong shape ({found}). The model's has batch shape "
        f"{batch}, the documents, and event shape {event}. Check the sizes, and .to_event.{wrap}",
    )


def _derived(q: Sites) -> list[str]:
    """The point masses that are a change of variables from auxiliary sites, as in an autoguide."""
    points = [
        name
        for name, site in latents_of(q).items()
        if support_of(site["fn"], site["value"]) == POINT
    ]
    drawn = sum(site["value"].numel() for site in q.values() if site["infer"].get("is_auxiliary"))
    return points if drawn == sum(q[name]["value"].numel() for name in points) else []
