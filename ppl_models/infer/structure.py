"""What a program's sites are, read from one trace of it.

Every tool asks this description. None looks at a site's name or at a model's attributes.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.distributions.hidden_markov import HiddenMarkovChain
from ppl_models.distributions.masked import innermost
from ppl_models.distributions.padded import Padded
from ppl_models.errors import InputError
from ppl_models.infer.families import families_of
from ppl_models.infer.mode import device_of, evaluating
from ppl_models.infer.traces import (
    NO_PLATE,
    Guide,
    Program,
    Site,
    asks_for_enumeration,
    documents_plate,
    is_derived,
    is_in,
    run_trace,
    sample_sites,
)
from ppl_models.protocol import named_sites_of
from ppl_models.seeding import seeded

Role = Literal["latent", "enumerated", "observed", "derived"]
Level = Literal["corpus", "document", "step"]  # a step of a text is a sentence


class SiteDescription(NamedTuple):
    role: Role
    level: Level
    shape: torch.Size  # of its value
    family: str  # z for z_1 and z_2. Any other site has its own name


@dataclass(frozen=True)
class Structure:
    """Of a model or a guide on one batch.

    Attributes:
        sites: By name, in the order in which they are sampled.
        step_mask: [documents, steps], False at padding. It is None unless one site has all of
            a document's steps.
        plate: The frame of the documents' plate, with its `name`, `dim` and `size`.
    """

    sites: dict[str, SiteDescription]
    step_mask: Tensor | None
    plate: Any

    def names(self, role: Role, level: Level | None = None) -> list[str]:
        sites = self.sites.items()
        return [name for name, site in sites if site.role == role and level in (None, site.level)]


@torch.no_grad()
def structure_of(program: Program, batch: Any) -> Structure:
    """It scores nothing, so no decoder runs, and it leaves the random stream as it was."""
    with seeded(0, device_of(program)):
        trace = run_trace(program, batch)
    sites = {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }
    masks = (_step_mask(site["fn"]) for site in sites.values())
    mask = next((each for each in masks if each is not None), None)
    plate = documents_plate(sample_sites(trace)) or NO_PLATE
    kinds = {name: (_role(site), site["value"].shape) for name, site in sites.items()}
    families = families_of(kinds, named_sites_of(program))
    described = {
        name: SiteDescription(
            role=_role(site),
            level=_level(site, plate, mask, is_numbered=families[name] != name),
            shape=site["value"].shape,
            family=families[name],
        )
        for name, site in sites.items()
    }
    return Structure(described, mask, plate)


def _role(site: Site) -> Role:
    if is_derived(site):
        return "derived"
    if site["is_observed"]:
        return "observed"
    return "enumerated" if asks_for_enumeration(site) else "latent"


def _level(site: Site, plate: Any, step_mask: Tensor | None, is_numbered: bool) -> Level:
    if not is_in(plate, site):
        return "corpus"
    event = site["fn"].event_shape
    has_steps = step_mask is not None and len(event) > 1 and event[0] == step_mask.shape[-1]
    return "step" if has_steps or is_numbered else "document"


def _step_mask(distribution: Distribution) -> Tensor | None:
    distribution = innermost(distribution)
    if isinstance(distribution, Padded | MarkovChain | HiddenMarkovChain | PlannedLikelihood):
        return distribution.sentence_mask
    return None


def step_texts(model: Program, batch: Any, structure: Structure, size: int = 1) -> list[list[str]]:
    """For each of a batch's `size` documents, which have no padding, the text of each step.

    A step that is no sentence has "". `structure` is the model's on any batch.
    """
    if structure.step_mask is None:
        return [[] for _ in range(size)]
    match getattr(batch, "sentences", None):
        case [[str(), *_], *_] as sentences:
            return [*map(list, sentences)]
    mask = structure_of(model, batch).step_mask
    return [[] if mask is None else [""] * mask.shape[-1] for _ in range(size)]


def refuse_messenger(guide: object) -> None:
    if isinstance(pyro.poutine.unwrap(guide), GuideMessenger):
        raise InputError(
            "A GuideMessenger runs inside its model, so its own density cannot be read apart. "
            "Write the guide as a function that samples each latent."
        )


def sampled_latents(model: Program, guide: Guide | None, batch: Any) -> list[str]:
    """The model's latent sites that are not summed out. The pair must be whole."""
    if isinstance(guide, AutoGuide):
        raise InputError(
            "An autoguide knows one batch alone. Train it on that batch with Pyro's SVI, and "
            "score it with ppl.estimate. If it has only latents of the whole corpus, pass the "
            "pair through ppl.from_pyro."
        )
    refuse_messenger(guide)
    with evaluating(model, guide, 0), pyro.get_param_store().scope():
        prior = structure_of(model, batch)
        wanted = set(prior.names("latent"))
        if guide is not None and (enumerated := prior.names("enumerated")):
            wanted |= structure_of(guide, batch).sites.keys() & enumerated
    names = [name for name in prior.sites if name in wanted]
    if names and guide is None:
        raise InputError(
            f'This needs the model\'s guide, for its latent "{names[0]}". To the command, pass '
            "--guide FILE.py:Class. A stored run keeps no code, so give a custom guide to load too."
        )
    if guide is not None and not names:
        raise InputError("This model has no latents for a guide to sample, so its guide is None.")
    return names
