"""Run a Pyro program with its latents at given numbers u, for many particles at once."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_models.infer.ais.slots import Slot
from ppl_models.infer.check.sites import is_particle
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.float64 import computing_as, has_decoder, scoring_dtype
from ppl_models.infer.importance import chunk_for
from ppl_models.infer.terms import log_probs, score, scored_as_the_likelihood
from ppl_models.infer.traces import (
    PARTICLES,
    Program,
    Site,
    Sites,
    asks_for_enumeration,
    documents_plate,
    enumerating,
    latents_of,
    plates_of,
    run_sites,
    values_of,
)

_CHUNK_NUMBERS = 2**18  # in u, over the particles of one run
_CHUNK_WORK = 2**25  # numbers that such a run keeps for its gradient
_SMALL_WORK = 2**20  # the same, for one particle of one document of a small model


class Run(NamedTuple):
    """`log_prior` is the density of the latents' numbers, as far as no site need score it."""

    sites: Sites
    log_prior: Tensor


Read = Callable[[Run], dict[str, Tensor]]


class Runner:
    """Of a model on one batch. Each u is [particles, documents, size], in the precision `dtype`.

    `broadcasts` says that the model is known to take particles in an outer plate.
    """

    def __init__(self, model: Program, batch: Any, broadcasts: bool) -> None:
        self.model, self.batch, self._broadcasts = model, batch, broadcasts
        self.sites = sites = run_sites(model, batch)
        self._enumerates = any(map(asks_for_enumeration, sites.values()))
        drawn = {k: site for k, site in latents_of(sites).items() if not asks_for_enumeration(site)}
        enumerated = run_sites(enumerating(poutine.condition(model, values_of(drawn))), batch)
        plate, self.size = documents_plate(sites), 0
        self.documents: int = plate.size
        self.slots: dict[str, Slot] = {}
        for name, site in drawn.items():
            is_enumerated = depends_on_enumeration(enumerated[name])
            self.slots[name] = Slot.of(site, plate.name, self.size, is_enumerated)
            self.size = self.slots[name].place.stop
        self._depth = max(-frame.dim for site in sites.values() for frame in plates_of(site))
        self.dtype, self.device = scoring_dtype(sites), sites[next(iter(drawn))]["value"].device
        self.chunk = max(1, _CHUNK_NUMBERS // max(1, self.size * self.documents))

    @cached_property
    def batching(self) -> Literal["broadcast", "vmap", "loop"]:
        """The quickest way to run many particles that gives each what it would get alone."""
        if self._broadcasts or self._agrees(partial(self._read_once, self.log_probs, self.model)):
            return "broadcast"
        mapped = torch.vmap(partial(self._read_once, self.log_probs, self.model))
        return "vmap" if not has_decoder(self.sites) and self._agrees(mapped) else "loop"

    @property
    def is_small(self) -> bool:
        """Whether it runs hundreds of particles at once, in about the time of a few."""
        if has_decoder(self.sites) or self.batching == "loop":
            return False
        return self._work < _SMALL_WORK * self.documents

    def chunk_of(self, program: Program) -> int:
        """How many particles to score at a time. Any program but the model is a cheap stand-in."""
        if self.batching == "loop":
            return 1
        if program is not self.model:
            return self.chunk
        return min(self.chunk, self._model_chunk)

    def read(self, read: Read, program: Program, u: Tensor) -> dict[str, Tensor]:
        """What is read from the program's runs at u, with the particles in front."""
        once = partial(self._read_once, read, program)
        if self.batching == "loop":
            return joined(torch.stack, [*map(once, u)])
        return once(u) if self.batching == "broadcast" else torch.vmap(once)(u)

    def values(self, run: Run) -> dict[str, Tensor]:
        """Those of the latents, without the dimensions that only let them broadcast."""
        lead = run.log_prior.shape[:-1]
        shapes = {name: self.sites[name]["value"].shape for name in self.slots}
        return {k: run.sites[k]["value"].reshape(lead + shape) for k, shape in shapes.items()}

    def log_probs(self, run: Run, hide: Collection[str] = ()) -> dict[str, Tensor]:
        """Under "", that of the latents and the text. Any other observed site has its own name."""
        counted = {*self.slots, *scored_as_the_likelihood(run.sites)}
        left_out = {*hide, *(name for name, slot in self.slots.items() if not slot.is_enumerated)}
        sites = score({name: site for name, site in run.sites.items() if name not in left_out})
        found = {"": run.log_prior}
        for name, log_p in log_probs(sites, scaled=False).items():
            key = "" if name in counted else name
            found[key] = found.get(key, torch.zeros_like(run.log_prior)) + log_p
        return found

    def _read_once(self, read: Read, program: Program, u: Tensor) -> dict[str, Tensor]:
        with computing_as(self.dtype):
            return read(self._run(program, u))

    def _run(self, program: Program, u: Tensor) -> Run:
        placed = _Placed(self.slots, u, self._depth)
        program = enumerating(placed(program)) if self._enumerates else placed(program)
        return Run(run_sites(program, self.batch), placed.log_prior)

    @cached_property
    def _probes(self) -> Tensor:
        """Two particles, all of whose numbers differ."""
        steps = torch.arange(2 * self.documents * self.size, dtype=self.dtype, device=self.device)
        return steps.cos().view(2, self.documents, self.size) / 2

    def _agrees(self, together: Callable[[Tensor], dict[str, Tensor]]) -> bool:
        """Whether this gives each of the probes the log-density that it has alone."""
        u = self._probes
        try:
            if has_decoder(self.sites):  # comparing its plans saves running it
                both, *alone = (self._run(self.model, each).sites for each in (u, *u))
                return all(is_particle(both, at, each) for at, each in enumerate(alone))
            found = together(u)[""]
        except (RuntimeError, ValueError, IndexError):
            return False
        wanted = torch.stack([self._read_once(self.log_probs, self.model, each)[""] for each in u])
        near = torch.finfo(self.dtype).eps ** 0.5
        return found.shape == wanted.shape and torch.allclose(found, wanted, near, near, True)

    @cached_property
    def _work(self) -> int:
        """How many numbers one particle's run keeps for its gradient, with the weights."""
        sizes = [1]

        def count(kept: Tensor) -> Tensor:
            sizes.append(kept.numel())
            return kept.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, Tensor.detach):
            self._read_once(self.log_probs, self.model, self._probes[0].clone().requires_grad_())
        return sum(sizes)

    @cached_property
    def _model_chunk(self) -> int:
        if has_decoder(self.sites):
            return chunk_for(self.model, self.batch)
        return max(1, _CHUNK_WORK // self._work)


def standard_log_prob(x: Tensor) -> Tensor:
    return -(x.square().sum(-1) + x.shape[-1] * math.log(2 * math.pi)) / 2


def joined(
    join: Callable[[list[Tensor]], Tensor], parts: list[dict[str, Tensor]]
) -> dict[str, Tensor]:
    return {name: join([part[name] for part in parts]) for name in parts[0]}


class _Placed(Messenger):
    """Give each latent its value at u, which is [documents, size] or has particles in front.

    It does the work of the particles' plate itself, so that it can run while another one is open.
    That plate lies to the left of the `depth` dimensions that the program's own plates take.
    """

    def __init__(self, slots: Mapping[str, Slot], u: Tensor, depth: int) -> None:
        super().__init__()
        self.slots, self.u, self.depth = slots, u, depth
        self.log_prior = u.new_zeros(u.shape[:-1])

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site) or site["infer"].get("_deterministic"):
            return
        if has_particles := self.u.dim() == 3:
            self._add_plate(site)
        if (slot := self.slots.get(site["name"])) is None:
            return
        own, at = slot.unflatten(self.u), slot.at  # `at` is the documents' dimension in `own`
        if has_particles:
            at = 1 + self.depth + slot.dim
            own = own.reshape(len(own), *[1] * (at - 1 - slot.at), *slot.shape)
        base, inner, outer = slot.form(site, own)
        site["value"], site["done"] = (value := inner(own)), True
        for transform in outer:
            site["value"] = transform(site["value"])
        if slot.is_noise:
            self.log_prior = self.log_prior + standard_log_prob(self.u[..., slot.place])
            return
        self._add(inner.log_abs_det_jacobian(own, value), at)
        if not slot.is_enumerated:
            self._add(base.log_prob(value), at)

    def _add_plate(self, site: Site) -> None:
        count = len(self.u)
        frame = CondIndepStackFrame(PARTICLES, -1 - self.depth, count, 0, count)
        site["cond_indep_stack"] = (frame, *site["cond_indep_stack"])
        shape = torch.broadcast_shapes(site["fn"].batch_shape, (count, *[1] * self.depth))
        if shape != site["fn"].batch_shape:
            site["fn"] = site["fn"].expand(shape)

    def _add(self, terms: Tensor, at: int) -> None:
        terms = terms.movedim(at, self.log_prior.dim() - 1).reshape(*self.log_prior.shape, -1)
        self.log_prior = self.log_prior + terms.sum(-1)
