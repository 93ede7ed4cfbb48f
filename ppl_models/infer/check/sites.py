"""Does a guide sample the model's sites, with their shapes, plates and supports?"""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.distributions.support import POINT, support_of
from ppl_models.errors import InputError, first_line
from ppl_models.infer.check.density import differ
from ppl_models.infer.check.faults import TIED, Fault, GuideError
from ppl_models.infer.masks import has_mask, masked_unlike
from ppl_models.infer.traces import (
    MOST_PLATES,
    Guide,
    Program,
    Site,
    Sites,
    as_particles,
    asks_for_enumeration,
    batch_shape_of,
    documents_plate,
    is_factor,
    is_flat,
    is_in,
    latents_of,
    plates_of,
    run_sites,
    values_of,
)

_PARTICLES = 11  # unlikely to be any other size, which would hide a fault
DOES_NOT_BROADCAST = (RuntimeError, ValueError, IndexError, AssertionError)
_MISMATCH = re.compile(r"Shape mismatch inside plate\(.*\) at site (\S+)")  # in Pyro's error
_LIBRARIES = {"torch", "pyro", "ppl_models"}


def model_faults(model: Program, batch: Any) -> Iterator[Fault]:
    """Is each site in the documents' plate, with a shape that its plates explain?"""
    sites = run_sites(model, batch)
    plate = documents_plate(sites)
    if not any(site["is_observed"] for site in sites.values()):
        yield Fault("missing", "The model observes nothing. Give its data to pyro.sample as obs=.")
    has_data = plate and any(s["is_observed"] and is_in(plate, s) for s in sites.values())
    for name, site in sites.items():
        frames = plates_of(site)
        is_data = site["is_observed"] and not (has_data and is_factor(site))
        if plate is None or (is_data and not is_in(plate, site)):
            yield Fault(
                "plate",
                f"The model's \"{name}\" is outside the documents' plate. Sample it inside "
                '`with pyro.plate("documents", len(batch))`. Only a latent or a factor of the '
                "whole corpus may lie outside it.",
            )
            continue
        if asks_for_enumeration(site) and not is_in(plate, site):
            yield Fault(
                "plate",
                f'"{name}" belongs to the whole corpus, so no batch can sum it out. Have the guide '
                "sample or enumerate it, and not the model.",
            )
        value = site["value"].shape[: site["value"].dim() - len(site["fn"].event_shape)]
        dims = {each.dim for each in frames}
        for shape in (site["fn"].batch_shape, value):
            if any(shape[dim] > 1 and dim not in dims for dim in range(-len(shape), 0)):
                yield Fault(
                    "shape",
                    f'The model\'s "{name}" has the batch shape {[*shape]}, which its plates do '
                    "not explain. Sample it in the documents' plate if it has a value for each, "
                    "and declare its own dimensions with .to_event.",
                )
                break


def mask_faults(model: Sites, guide: Sites) -> Iterator[Fault]:
    """`model` was run at the guide's values."""
    for name in masked_unlike(model, guide)[:1]:
        yield Fault(
            "mask",
            f'The model and the guide do not mask "{name}" alike, which would make the likelihood '
            "wrong. Give both the same mask. For the latent of an obs_mask, that is ~obs_mask.",
        )


def site_faults(model: Program, guide: Guide, batch: Any) -> Iterator[Fault]:
    prior, plate = latents_of(sites := run_sites(model, batch)), documents_plate(sites)
    try:
        q = run_sites(guide, batch)
    except InputError:
        raise
    except ValueError as error:
        if found := _MISMATCH.search(str(error)):
            kind, message = _misfit(found[1], prior.get(found[1]), first_line(error))
            raise GuideError([Fault(kind, f"{message} {TIED}")]) from None
        raise
    except (RuntimeError, IndexError, TypeError) as error:
        raise GuideError([_crash(error)]) from error
    for name, site in prior.items():
        if q[name]["is_observed"] if name in q else not asks_for_enumeration(site):
            advice = ""
            if site["fn"].has_enumerate_support:
                advice += ' Or have the model sum it out, with infer={"enumerate": "parallel"}.'
            if has_mask(site):
                advice += " Mask it as the model does."
            yield Fault(
                "missing",
                f'The guide does not sample "{name}". Add pyro.sample("{name}", ...), with no obs, '
                f"and an event shape of {list(site['fn'].event_shape)}.{advice}",
            )
    derived = _derived({name: site for name, site in q.items() if is_in(plate, site)})
    for name, site in q.items():
        if name in prior:
            # A latent of the corpus gets no weight in a score, so it may be a point estimate.
            may_be_a_point = name in derived or not is_in(plate, prior[name])
            yield from _compare(name, site, prior[name], may_be_a_point)
        elif not (site["is_observed"] or _is_auxiliary(site, plate, derived)):
            yield Fault(
                "extra",
                f'The guide has a site "{name}" that is no latent of the model, which has '
                f"{', '.join(prior)}. Rename or remove it: it would change the bound.",
            )


def _is_auxiliary(site: Site, plate: Any, derived: list[str]) -> bool:
    """Whether the guide draws it only to make latents from it, which leaves the bound right."""
    return bool(site["infer"].get("is_auxiliary") and (derived or not is_in(plate, site)))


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


@torch.no_grad()
def takes_particles(model: Program, guide: Guide, batch: Any) -> bool:
    """Whether the pair gives each of several particles at once what it gives that one alone.

    If either does not broadcast, the particles are simply taken one at a time.
    """
    prior = run_sites(model, batch)
    if not (is_flat(prior) and guide_takes_particles(guide, batch)):
        return False
    try:
        together = run_sites(model, batch, 2, values_of(latents_of(run_sites(guide, batch, 2))))
        for at in range(2):
            alone = run_sites(model, batch, given=_particle(together, at, latents_of(prior)))
            if not is_particle(together, at, alone):
                return False
    except DOES_NOT_BROADCAST:
        return False
    return True


@torch.no_grad()
def guide_takes_particles(guide: Guide, batch: Any) -> bool:
    single = run_sites(guide, batch)
    if not is_flat(single):
        return False
    try:
        together = run_sites(guide, batch, _PARTICLES)
        for name, site in latents_of(single).items():
            wanted = as_particles(site["value"].expand(_PARTICLES, *site["value"].shape), site)
            if together[name]["value"].shape != wanted.shape:
                return False
        alone = run_sites(guide, batch, given=_particle(together, -1, latents_of(single)))
        with suppress(KeyError, NotImplementedError):  # a flow may have no inverse to compare by
            for name in latents_of(single).keys() - _points(single):
                if differ(_outcome(together[name])[-1], _outcome(alone[name]), [alone[name]]):
                    return False
    except DOES_NOT_BROADCAST:
        return False
    return True


def _particle(together: Sites, at: int, like: Sites) -> dict[str, Tensor]:
    return {k: together[k]["value"][at].reshape(site["value"].shape) for k, site in like.items()}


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
    return torch.atleast_1d(site["fn"].log_prob(site["value"]))


def _compare(name: str, site: Site, prior: Site, may_be_a_point: bool) -> Iterator[Fault]:
    plates, wanted = ([frame.name for frame in each["cond_indep_stack"]] for each in (site, prior))
    if plates != wanted:
        where = f"in the plate {', '.join(plates)}" if plates else "outside any plate"
        right = f'in pyro.plate("{wanted[0]}", ...)' if wanted else "outside any plate"
        yield Fault(
            "plate", f'The guide samples "{name}" {where}. Sample it {right}, as the model does.'
        )
    elif _sizes(site) != _sizes(prior):
        yield Fault(
            "plate",
            f'The plates around "{name}" have the sizes {_sizes(site)} in the guide, and '
            f"{_sizes(prior)} in the model. That of the documents must have the size len(batch).",
        )
    shape, event = (list(each) for each in (site["fn"].batch_shape, site["fn"].event_shape))
    if event != list(prior["fn"].event_shape) or len(shape) > max(1, len(prior["fn"].batch_shape)):
        yield _misfit(name, prior, f"batch shape {shape} and event shape {event}")
        return
    ours, theirs = (support_of(each["fn"], each["value"]) for each in (site, prior))
    if ours != theirs and not (may_be_a_point and ours == POINT):
        yield Fault(
            "support",
            f"The support of the guide's \"{name}\" is {ours}, and the prior's is {theirs}. The "
            "likelihood would be wrong. Use a distribution with the prior's support.",
        )


def _sizes(site: Site) -> list[int]:
    """Of its plates, as its value has them. A plate that was given no size broadcasts nothing."""
    shape = (1,) * MOST_PLATES + batch_shape_of(site)
    return [shape[each.dim] if each.size == -1 else each.size for each in plates_of(site)]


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
    points = _points(q)
    drawn = sum(site["value"].numel() for site in q.values() if site["infer"].get("is_auxiliary"))
    return points if drawn == sum(q[name]["value"].numel() for name in points) else []


def _points(q: Sites) -> list[str]:
    latents = latents_of(q).items()
    return [name for name, site in latents if support_of(site["fn"], site["value"]) == POINT]
