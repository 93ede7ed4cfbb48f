"""A model's latents as one unconstrained vector x for each document, and its density in x.

A Normal, or a chain of Normals, is written by its noise, so that its prior in x is standard normal
however its parents move it. Any other latent is itself, mapped to the real numbers if need be.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to

from ppl_models.distributions.forms import REAL, declares_its_support, support_of
from ppl_models.distributions.noise import from_noise, has_noise_form
from ppl_models.errors import InputError
from ppl_models.infer.check.sites import is_particle
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.terms import log_probs, score, scored_as_the_likelihood
from ppl_models.infer.traces import (
    PARTICLES,
    Program,
    Site,
    Sites,
    asks_for_enumeration,
    documents_plate,
    enumerating,
    is_flat,
    latents_of,
    plates_of,
    run_sites,
    values_of,
)

_CHUNK_NUMBERS = 2**18  # in x, over the particles that a model takes at a time


class CannotAnneal(InputError):
    """A latent has no coordinates in which a chain could move."""


class Slot(NamedTuple):
    """Where a site is in x. `shape` is that of all documents' coordinates, with theirs at `at`."""

    place: slice
    shape: torch.Size
    at: int
    is_noise: bool

    def transform(self, site: Site, like: Tensor) -> Transform:
        """From these coordinates to the site's value."""
        found: Any = from_noise(site["fn"], like) if self.is_noise else None
        return found or _from_reals(site["fn"])

    def unflatten(self, x: Tensor) -> Tensor:
        """[..., documents, all sites' coordinates] -> [..., *shape]"""
        own = [*self.shape[: self.at], *self.shape[self.at + 1 :]]
        lead = x.dim() - 2
        return x[..., self.place].reshape(*x.shape[:-1], *own).movedim(lead, lead + self.at)

    def flatten(self, own: Tensor) -> Tensor:
        """[..., *shape] -> [..., documents, this site's coordinates]"""
        lead = own.dim() - len(self.shape)
        return own.movedim(lead + self.at, lead).reshape(*own.shape[:lead], self.shape[self.at], -1)


class Run(NamedTuple):
    """One run of a program at some x. `log_base` is its density's share that no site scores."""

    sites: Sites
    log_base: Tensor


class Coordinates:
    """Of a model on one batch. Each x is [particles, documents, size].

    `vectorized` says whether the model takes many particles at once. With None, that is tried.
    """

    def __init__(self, model: Program, batch: Any, vectorized: bool | None) -> None:
        self.model, self.batch = model, batch
        latents = latents_of(sites := run_sites(model, batch))
        values = {k: site["value"] for k, site in latents.items() if not asks_for_enumeration(site)}
        enumerated = run_sites(enumerating(poutine.condition(model, values)), batch)
        plate, self.size = documents_plate(sites), 0
        self.documents: int = plate.size
        self.slots: dict[str, Slot] = {}
        for name, value in values.items():
            distribution = (site := latents[name])["fn"]
            is_noise = has_noise_form(distribution, value)
            is_noise &= not depends_on_enumeration(enumerated[name])
            shape = value.shape if is_noise else _unconstrained_shape(name, site)
            (dim,) = (each.dim for each in plates_of(site) if each.name == plate.name)
            place = slice(self.size, self.size + shape.numel() // plate.size)
            self.slots[name] = Slot(place, shape, len(distribution.batch_shape) + dim, is_noise)
            self.size = place.stop
        self.example = self.of(values)
        self.vectorized = (
            is_flat(sites) and self._takes_particles() if vectorized is None else vectorized
        )
        self.chunk = max(1, _CHUNK_NUMBERS // max(1, self.size * self.documents))

    @property
    def has_standard_prior(self) -> bool:
        return all(slot.is_noise for slot in self.slots.values())

    def map(
        self,
        read: Callable[[Run], Mapping[str, Tensor]],
        program: Program,
        x: Tensor,
        chunk: int | None = None,
    ) -> dict[str, Tensor]:
        """Run the program at each x, and join what is read from the runs along the particles."""
        return _joined([read(self._run(program, part)) for part in self._parts(x, chunk)], self)

    def latents(self, x: Tensor) -> dict[str, Tensor]:
        return self.map(lambda run: {k: run.sites[k]["value"] for k in self.slots}, self.model, x)

    def log_joint(
        self, program: Program, x: Tensor, chunk: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """log p(x, text), and that of each other observed site given those two."""
        found = self.map(self._log_probs, program, x, chunk)
        return found.pop(""), found

    def with_gradient(
        self, program: Program, x: Tensor, chunk: int | None = None, hide: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """The first result of `log_joint`, less the site `hide`, and its gradient in x."""
        found = []
        for part in self._parts(x.detach(), chunk):
            with torch.enable_grad():
                log_p = self._log_probs(self._run(program, part.requires_grad_()), hide)[""]
                (gradient,) = torch.autograd.grad(log_p.sum(), part)
            found.append({"log_p": log_p.detach(), "gradient": gradient})
        log_p, gradient = _joined(found, self).values()
        return log_p, gradient

    def draws_from_prior(self, count: int) -> Tensor:
        if not self.has_standard_prior:
            return self.draws_of(self.model, count, vectorized=False)
        return torch.randn_like(self.example.expand(count, -1, -1).contiguous())

    def draws_of(self, program: Program, count: int, vectorized: bool) -> Tensor:
        """A guide's, as x."""
        sizes = [count] if vectorized else [None] * count
        drawn = [self.of(values_of(run_sites(program, self.batch, size)), size) for size in sizes]
        return drawn[0] if vectorized else torch.stack(drawn)

    def of(self, latents: Mapping[str, Tensor], particles: int | None = None) -> Tensor:
        """The x of these values. It has a first dimension only if they have `particles`."""
        given = {name: latents[name] for name in self.slots}
        sites = run_sites(self.model, self.batch, particles, given)
        own = (
            slot.flatten(slot.transform(sites[name], given[name]).inv(given[name]))
            for name, slot in self.slots.items()
        )
        return torch.cat([*own], -1)

    def _takes_particles(self) -> bool:
        x = torch.stack([self.example, self.example / 2])
        try:
            together = self._run(self.model, x).sites
            for at, alone in enumerate(self._run(self.model, each).sites for each in x):
                if not is_particle(together, at, alone):
                    return False
        except (RuntimeError, ValueError, IndexError):
            return False
        return True

    def _parts(self, x: Tensor, chunk: int | None) -> Iterator[Tensor]:
        yield from x.split(min(chunk or self.chunk, self.chunk)) if self.vectorized else x

    def _run(self, program: Program, x: Tensor) -> Run:
        placed = _Placed(self.slots, x)
        return Run(run_sites(enumerating(placed(program)), self.batch), placed.log_base)

    def _log_probs(self, run: Run, hide: str | None = None) -> dict[str, Tensor]:
        counted = {*self.slots, *scored_as_the_likelihood(run.sites)}
        left_out = {hide, *(name for name, slot in self.slots.items() if slot.is_noise)}
        sites = {name: site for name, site in run.sites.items() if name not in left_out}
        found = {"": run.log_base}
        for name, log_p in log_probs(score(sites), scaled=False).items():
            key = "" if name in counted else name
            found[key] = found.get(key, torch.zeros_like(run.log_base)) + log_p
        return found


def standard_log_prob(x: Tensor) -> Tensor:
    return -(x.square().sum(-1) + x.shape[-1] * math.log(2 * math.pi)) / 2


def _joined(parts: list[Any], coordinates: Coordinates) -> dict[str, Tensor]:
    join = torch.cat if coordinates.vectorized else torch.stack
    return {name: join([part[name] for part in parts]) for name in parts[0]}


def _from_reals(distribution: Distribution) -> Transform:
    """Through its innermost constraint, since torch has no transform for that of a mixture."""
    support: Any = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return biject_to(support)


def _unconstrained_shape(name: str, site: Site) -> torch.Size:
    distribution, value = site["fn"], site["value"]
    if support_of(distribution, value) == REAL or declares_its_support(distribution):
        try:
            return _from_reals(distribution).inverse_shape(value.shape)
        except NotImplementedError:
            pass
    raise CannotAnneal(
        f'Annealing moves each latent along a gradient, and cannot move "{name}", a '
        f"{type(distribution).__name__} on {support_of(distribution, value)}. If it is discrete, "
        'have the model enumerate it. Otherwise use the estimator "is".'
    )


class _Placed(Messenger):
    """Give each latent its value at x, which is [documents, size] or has particles in front.

    It does the work of the particles' plate itself, so that it can run while another one is open.
    """

    def __init__(self, slots: Mapping[str, Slot], x: Tensor) -> None:
        super().__init__()
        self.slots, self.x, self.log_base = slots, x, x.new_zeros(x.shape[:-1])

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site) or site["infer"].get("_deterministic"):
            return
        if self.x.dim() == 3:
            frame = CondIndepStackFrame(PARTICLES, -2, len(self.x), 0, len(self.x))
            site["cond_indep_stack"] = (frame, *site["cond_indep_stack"])
            shape = torch.broadcast_shapes(site["fn"].batch_shape, self.x.shape[:-1])
            if shape != site["fn"].batch_shape:
                site["fn"] = site["fn"].expand(shape)
        if (slot := self.slots.get(site["name"])) is None:
            return
        transform = slot.transform(site, own := slot.unflatten(self.x))
        site["value"], site["done"] = transform(own), True
        if slot.is_noise:
            self.log_base = self.log_base + standard_log_prob(self.x[..., slot.place])
            return
        volume = transform.log_abs_det_jacobian(own, site["value"])
        at = self.x.dim() - 2  # the documents' place in `log_base`
        volume = volume.movedim(at + slot.at, at).reshape(*self.log_base.shape, -1)
        self.log_base = self.log_base + volume.sum(-1)
