"""Each document's log-densities and ELBO terms, read off a model's sites and its guide's."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.distributions.forms import closed_form_kl
from ppl_models.distributions.support import log_prob_within
from ppl_models.errors import InputError
from ppl_models.infer.enumeration import depends_on_enumeration, is_enumerated, summed_out
from ppl_models.infer.families import families_of, summed_by
from ppl_models.infer.traces import (
    NO_PLATE,
    Program,
    Site,
    Sites,
    documents_plate,
    enumerating,
    in_particles,
    is_in,
    latents_of,
    per_document,
    run_sites,
    sample_sites,
)

TEXT = "tokens"  # if a model has this observed site, its likelihood is that of this site alone


class Terms(NamedTuple):
    """Each of shape [..., documents], in nats, with no beta or free bits."""

    reconstruction: Tensor  # of all observed sites
    kl: dict[str, Tensor]  # by site, or by family of numbered sites

    @property
    def elbo(self) -> Tensor:
        return self.reconstruction - sum(self.kl.values())


class Draw(NamedTuple):
    """A guide's sites, and the model's at those values with its enumerated sites enumerated."""

    model: Sites
    guide: Sites

    @classmethod
    def of(cls, model_trace: Trace, guide_trace: Trace) -> "Draw":
        return cls(sample_sites(model_trace), sample_sites(guide_trace))

    @classmethod
    def unscored(cls, model: Program, guide: Program, batch: Any, particles: int | None) -> "Draw":
        """One run of both, with that many particles, `as_scored`. No site has a `log_prob` yet."""
        trace = poutine.trace(in_particles(guide, particles)).get_trace(batch)
        replayed = poutine.replay(enumerating(in_particles(model, particles)), trace)
        return cls(run_sites(replayed, batch), sample_sites(trace)).as_scored()

    @classmethod
    def of_latents(
        cls, model: Program, guide: Program, batch: Any, particles: int | None
    ) -> "Draw":
        """One run of both, scored without the model's observed sites, so that no decoder runs."""
        draw = cls.unscored(model, guide, batch, particles)
        return cls(score(latents_of(draw.model)), score(draw.guide))

    def as_scored(self) -> "Draw":
        """What counts in a document's score. A factor or an observed site of the guide does not."""
        plate = self.plate
        return Draw(as_scored(self.model, plate), as_scored(latents_of(self.guide), plate))

    @property
    def plate(self) -> Any:
        return documents_plate(self.model) or NO_PLATE

    @property
    def latents(self) -> Sites:
        """The model's, apart from those that are summed out."""
        return {k: site for k, site in latents_of(self.model).items() if not is_enumerated(site)}

    def log_q(self) -> dict[str, Tensor]:
        plate = self.plate
        return {k: per_document(site["log_prob"], site, plate) for k, site in self.guide.items()}

    def kl(self, log_p: Mapping[str, Tensor], known: Collection[str] = ()) -> dict[str, Tensor]:
        """By family: in closed form where that holds, and log q - log p at the draws elsewhere.

        `known` is as for `families_of`.
        """
        latents, drawn, plate = self.latents, latents_of(self.guide), self.plate
        log_q, closed, kl = self.log_q(), closed_form_kls(latents, drawn), {}
        for name in latents:
            if name not in drawn:
                raise InputError(f'The guide does not sample the model\'s site "{name}".')
            if name in closed:
                site = drawn[name]
                scaled = scale_and_mask(closed[name], site["scale"], site["mask"])
                kl[name] = per_document(scaled, site, plate)
            else:
                kl[name] = log_q[name] - log_p[name]
        for name in drawn.keys() - kl.keys():  # an autoguide draws "z_unconstrained" to make z
            owner = name.removesuffix("_unconstrained")
            kl[owner] = kl.get(owner, 0) + log_q[name]
        shapes = {name: site["value"].shape for name, site in latents.items()}
        return summed_by(families_of(shapes, known), kl)

    def terms(self, known: Collection[str] = ()) -> Terms:
        log_p = log_probs(self.model)
        observed = [log_p[name] for name, site in self.model.items() if site["is_observed"]]
        observed += [  # as in Pyro, a guide's factor is taken off the ELBO
            -per_document(site["log_prob"], site, self.plate)
            for site in self.guide.values()
            if site["is_observed"]
        ]
        return Terms(sum(observed[1:], observed[0]), self.kl(log_p, known))


def as_scored(sites: Sites, plate: Any) -> Sites:
    """The documents' own sites, without `poutine.scale`, which belongs to training alone."""
    return {name: _unscaled(site) for name, site in sites.items() if is_in(plate, site)}


def _unscaled(site: Site) -> Site:
    if _is_one(site["scale"]):
        return site
    site = site | {"scale": 1.0}
    if "unscaled_log_prob" in site:
        site["log_prob"] = scale_and_mask(site["unscaled_log_prob"], mask=site["mask"])
    return site


def score(sites: Sites) -> Sites:
    """Give each site its `log_prob`, as Pyro's traces do."""
    for site in sites.values():
        site["unscaled_log_prob"] = log_prob_within(site["fn"], site["value"])
        site["log_prob"] = scale_and_mask(site["unscaled_log_prob"], site["scale"], site["mask"])
    return sites


def log_probs(sites: Sites) -> dict[str, Tensor]:
    """Each scored site's log-density, [..., documents], with the enumerated sites summed out.

    A site that depends on an enumerated one is then scored given the sites before it, in this
    order: the latents, the text, and the other observed sites.
    """
    plate, found = documents_plate(sites) or NO_PLATE, {}
    groups: dict[str | None, list[str]] = {}
    for name in sorted(sites, key=lambda name: (sites[name]["is_observed"], name != TEXT)):
        site = sites[name]
        if is_enumerated(site):
            continue
        if depends_on_enumeration(site):
            # Without a text only the total of the observed sites is needed, which is less work.
            together = site["is_observed"] and TEXT not in sites and _is_one(site["scale"])
            groups.setdefault(None if together else name, []).append(name)
        else:
            found[name] = per_document(site["log_prob"], site, plate)
    totals = summed_out(sites, [*groups.values()], plate) if groups else []
    for (*others, last), total in zip(groups.values(), totals, strict=True):
        found |= dict.fromkeys(others, 0 * total) | {last: total * sites[last]["scale"]}
    return found


def _is_one(scale: Any) -> bool:
    return isinstance(scale, int | float) and scale == 1


def scored_as_the_likelihood(sites: Sites) -> list[str]:
    """The observed sites that make up log p(x): the text alone if there is one, or else all."""
    observed = [name for name, site in sites.items() if site["is_observed"]]
    return [TEXT] if TEXT in observed else observed


def log_joint(model: Program, batch: Any, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """log p(latents) and log p(x | latents), each [documents], for one value of each latent."""
    sites = run_sites(enumerating(poutine.condition(model, dict(given))), batch)
    for name in given.keys() & sites.keys():
        sites[name] |= {"is_observed": False}
    sites = as_scored(sites, documents_plate(sites) or NO_PLATE)
    log_p = log_probs(score(sites))
    likelihood: Any = sum(log_p[name] for name in scored_as_the_likelihood(sites))
    return sum((log_p[name] for name in given if name in log_p), 0 * likelihood), likelihood


def closed_form_kls(latents: Sites, guide: Sites) -> dict[str, Tensor]:
    """The KL of each of the model's latent sites for which a closed form is known and valid."""
    # A site's KL averages over that site with its parents in the model held fixed. That is wrong
    # if the guide draws a parent later, from that very site.
    if list(latents) != list(guide):
        return {}
    found = {
        name: closed_form_kl(site["fn"], latents[name]["fn"], site["value"])
        for name, site in guide.items()
        if not depends_on_enumeration(latents[name]) and _are_weighed_alike(site, latents[name])
    }
    return {name: kl for name, kl in found.items() if kl is not None}


def _are_weighed_alike(one: Site, other: Site) -> bool:
    """If not, the two log-densities' difference is no multiple of a KL."""
    if (one["mask"] is None) != (other["mask"] is None):
        return False
    if isinstance(one["scale"], Tensor) or isinstance(other["scale"], Tensor):
        return bool(torch.as_tensor(one["scale"] == other["scale"]).all())
    return math.isclose(one["scale"], other["scale"])
