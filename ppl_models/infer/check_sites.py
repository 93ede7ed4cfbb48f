"""Does a guide sample the model's sites, with their shapes, plates and supports?"""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ppl_models.distributions.support import POINT, support_of
from ppl_models.errors import first_line
from ppl_models.infer.faults import Fault, GuideError
from ppl_models.infer.traces import Guide, Site, Sites, latents_of, run_sites

_PARTICLES = 11  # unlikely to be any other size, which would hide a fault
_LIBRARIES = {"torch", "pyro", "ppl_models"}


def site_faults(model: Any, guide: Guide, batch: Any) -> Iterator[Fault]:
    prior = latents_of(run_sites(model, batch))
    try:
        q = run_sites(guide, batch)
    except ValueError as error:
        if found := re.search(r"Shape mismatch inside plate\(.*\) at site (\S+)", str(error)):
            raise GuideError([_misfit(found[1], prior.get(found[1]), first_line(error))]) from None
        raise
    except (RuntimeError, IndexError, TypeError) as error:
        raise GuideError([_crash(error)]) from error
    for name in (name for name in prior if name not in q or q[name]["is_observed"]):
        yield Fault(
            "missing",
            f'The guide does not sample "{name}". Add pyro.sample("{name}", ...), with no obs, '
            f"and an event shape of {list(prior[name]['fn'].event_shape)}.",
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
        else "z_t is [documents, dim] and z is [documents, sentences, dim], so z_t needs "
        "unsqueeze(-2) to meet the sentences."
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


def _compare(name: str, site: Site, prior: Site, is_derived: bool) -> Iterator[Fault]:
    plates, wanted = ([frame.name for frame in each["cond_indep_stack"]] for each in (site, prior))
    if plates != wanted:
        where = f"in the plate {', '.join(plates)}" if plates else "outside any plate"
        yield Fault(
            "plate",
            f'The guide samples "{name}" {where}. Sample it inside '
            f'pyro.plate("{wanted[0]}", len(batch)), and no other.',
        )
    elif any(frame.size != prior["fn"].batch_shape[-1] for frame in site["cond_indep_stack"]):
        yield Fault("plate", f'The plate around "{name}" must have the size len(batch).')
    shape, event = (list(each) for each in (site["fn"].batch_shape, site["fn"].event_shape))
    if event != list(prior["fn"].event_shape) or shape[:-1]:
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
