"""Run a Pyro program with its latents at given numbers u, for many particles at once."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from itertools import starmap
from typing import Any, Literal, NamedTuple

import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_models.infer.ais.slots import NothingToAnneal, Slot
from ppl_models.infer.check.sites import DOES_NOT_BROADCAST, is_particle
from ppl_models.infer.enumeration import depends_on_enumeration, with_enumerated
from ppl_models.infer.float64 import computing_as, has_decoder, scoring_dtype
from ppl_models.infer.importance import chunk_for
from ppl_models.infer.masks import extended, has_mask, mask_of
from ppl_models.infer.terms import as_scored, log_probs, score, scored_as_the_likelihood
from ppl_models.infer.traces import (
    PARTICLES,
    Program,
    Site,
    Sites,
    as_particles,
    asks_for_enumeration,
    documents_plate,
    enumerating,
    is_derived,
    is_in,
    latents_of,
    plates_of,
    refuse_subsampling,
    run_sites,
    values_of,
)

_CHUNK_NUMBERS = 2**18  # in u, over the particles of one run
_CHUNK_WORK = 2**24  # numbers that such a run keeps for its gradient
_SMALL_WORK = 2**20  # the same, for one particle of one document of a small model
_SMALL_PARTICLE = 2**14  # of those, the ones that are the particle's own, and no weights


class Run(NamedTuple):
    """`log_prior` is the density of the latents' numbers, as far as no site need score it."""

    sites: Sites
    log_prior: Tensor


Values = dict[str, Tensor]  # by site
Read = Callable[[Run], Values]


class Runner:
    """Of a model on one batch. Each u is [particles, documents, size], in the precision `dtype`.

    Args:
        broadcasts: Whether the model is known to take particles in an outer plate.
        summed_out: Discrete sites to enumerate, beside those that the model asks for.

    Attributes:
        corpus_latents: The names of those outside the documents' plate. They have no place in u,
            and each particle is given a value for them.
    """

    def __init__(
        self, model: Program, batch: Any, broadcasts: bool, summed_out: Collection[str] = ()
    ) -> None:
        self.model, self.batch, self._broadcasts = model, batch, broadcasts
        self.sites = sites = run_sites(model, batch)
        self.plate = plate = documents_plate(sites)
        self.documents: int = plate.size
        refuse_subsampling(plate, sites)
        latents = latents_of(sites)
        self.corpus_latents = [name for name, site in latents.items() if not is_in(plate, site)]
        self._summed_out = {
            name
            for name, site in latents.items()
            if is_in(plate, site) and (name in summed_out or asks_for_enumeration(site))
        }
        drawn = {name: site for name, site in latents.items() if name not in self._summed_out}
        enumerated = run_sites(self._enumerating(poutine.condition(model, values_of(drawn))), batch)
        self.slots: dict[str, Slot] = {}
        self.size = 0
        for name in (name for name in drawn if name not in self.corpus_latents):
            is_enumerated = depends_on_enumeration(enumerated[name])
            self.slots[name] = Slot.of(drawn[name], plate, self.size, is_enumerated)
            self.size = self.slots[name].place.stop
        if not self.slots:
            raise NothingToAnneal("No document of this model has a continuous latent of its own.")
        self._depth = max(-frame.dim for site in sites.values() for frame in plates_of(site))
        self.dtype, self.device = scoring_dtype(sites), sites[next(iter(drawn))]["value"].device
        self.chunk = max(1, _CHUNK_NUMBERS // max(1, self.size * self.documents))

    @cached_property
    def batching(self) -> Literal["broadcast", "vmap", "loop"]:
        """The quickest way to run many particles that gives each what it would get alone."""
        once = partial(self._read_once, self.log_probs, self.model)
        if self._broadcasts or self._agrees(once):
            return "broadcast"
        return "vmap" if not has_decoder(self.sites) and self._agrees(torch.vmap(once)) else "loop"

    @property
    def is_small(self) -> bool:
        """Whether it runs hundreds of particles at once, in about the time of a few."""
        if has_decoder(self.sites) or self.batching == "loop":
            return False
        if self.batching == "vmap":
            return self._work < _SMALL_WORK * self.documents
        shared, each = self._work - self._added_work, self._added_work / self.documents
        return shared < _SMALL_WORK and each < _SMALL_PARTICLE

    def chunk_of(self, program: Program) -> int:
        """How many particles to score at a time. Any program but the model is a cheap stand-in."""
        if self.batching == "loop":
            return 1
        if program is not self.model:
            return self.chunk
        return min(self.chunk, self._model_chunk)

    def read(self, read: Read, program: Program, u: Tensor, corpus: Values) -> Values:
        """What is read from the program's runs at u, with the particles in front."""
        once = partial(self._read_once, read, program)
        if self.batching == "loop":
            return joined(torch.stack, [*starmap(once, _one_by_one(u, corpus))])
        return (once if self.batching == "broadcast" else torch.vmap(once))(u, corpus)

    def values(self, run: Run) -> dict[str, Tensor]:
        """Those of the latents, without the dimensions that only let them broadcast."""
        lead = run.log_prior.shape[:-1]
        shapes = {name: self.sites[name]["value"].shape for name in self.slots}
        return {k: run.sites[k]["value"].reshape(lead + shape) for k, shape in shapes.items()}

    def log_probs(self, run: Run, hide: Collection[str] = ()) -> dict[str, Tensor]:
        """Under "", that of the latents and the text. Any other observed site has its own name."""
        sites = as_scored(run.sites, self.plate)
        counted = {*self.slots, *scored_as_the_likelihood(sites)}
        left_out = {*hide, *(name for name, slot in self.slots.items() if not slot.is_enumerated)}
        sites = score({name: site for name, site in sites.items() if name not in left_out})
        found = {"": run.log_prior}
        for name, log_p in log_probs(sites).items():
            key = "" if name in counted else name
            found[key] = found.get(key, torch.zeros_like(run.log_prior)) + log_p
        return found

    def _read_once(self, read: Read, program: Program, u: Tensor, corpus: Values) -> Values:
        with computing_as(self.dtype):
            return read(self._run(program, u, corpus))

    def _run(self, program: Program, u: Tensor, corpus: Values) -> Run:
        placed = _Placed(self.slots, u, corpus, self._depth)
        return Run(run_sites(self._enumerating(placed(program)), self.batch), placed.log_prior)

    def _enumerating(self, program: Program) -> Program:
        names = self._summed_out
        return enumerating(with_enumerated(program, names)) if names else program

    @cached_property
    def _probes(self) -> tuple[Tensor, Values]:
        """Two particles, all of whose numbers differ."""
        steps = torch.arange(2 * self.documents * self.size, dtype=self.dtype, device=self.device)
        runs = [self.sites, run_sites(self.model, self.batch)] if self.corpus_latents else []
        corpus = {k: torch.stack([run[k]["value"] for run in runs]) for k in self.corpus_latents}
        return steps.cos().view(2, self.documents, self.size) / 2, corpus

    def _agrees(self, together: Callable[[Tensor, Values], Values]) -> bool:
        """Whether this gives each of the probes the log-density that it has alone."""
        probes, model = _one_by_one(*self._probes), self.model
        try:
            if has_decoder(self.sites):  # comparing its plans saves running it
                both, *alone = (self._run(model, *each).sites for each in (self._probes, *probes))
                return all(is_particle(both, at, each) for at, each in enumerate(alone))
            found = together(*self._probes)[""]
        except DOES_NOT_BROADCAST:
            return False
        wanted = torch.stack([self._read_once(self.log_probs, model, *each)[""] for each in probes])
        near = torch.finfo(self.dtype).eps ** 0.5
        return found.shape == wanted.shape and torch.allclose(found, wanted, near, near, True)

    @cached_property
    def _work(self) -> int:
        """How many numbers one particle's run keeps for its gradient, with the weights."""
        return self._kept_by(*_one_by_one(*self._probes)[0])

    def _kept_by(self, u: Tensor, corpus: Values) -> int:
        sizes = [1]

        def count(kept: Tensor) -> Tensor:
            sizes.append(kept.numel())
            return kept.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, Tensor.detach):
            self._read_once(self.log_probs, self.model, u.clone().requires_grad_(), corpus)
        return sum(sizes)

    @cached_property
    def _model_chunk(self) -> int:
        if has_decoder(self.sites):
            return chunk_for(self.model, self.batch)
        return max(1, _CHUNK_WORK // self._added_work)

    @cached_property
    def _added_work(self) -> int:
        """What a second particle adds to `_work`. If it is broadcast, it shares the weights."""
        if self.batching != "broadcast":
            return self._work
        return max(self._kept_by(*self._probes) - self._work, self.size * self.documents)


def standard_log_prob(x: Tensor) -> Tensor:
    return -(x.square().sum(-1) + x.shape[-1] * math.log(2 * math.pi)) / 2


def joined(join: Callable[[list[Tensor]], Tensor], parts: list[Values]) -> Values:
    return {name: join([part[name] for part in parts]) for name in parts[0]}


def _one_by_one(u: Tensor, corpus: Values) -> list[tuple[Tensor, Values]]:
    return [(own, {name: each[at] for name, each in corpus.items()}) for at, own in enumerate(u)]


class _Placed(Messenger):
    """Give each latent its value at u, which is [documents, size] or has particles in front.

    It does the work of the particles' plate itself, so that it can run while another one is open.
    That plate lies to the left of the `depth` dimensions that the program's own plates take.
    """

    def __init__(self, slots: Mapping[str, Slot], u: Tensor, corpus: Values, depth: int) -> None:
        super().__init__()
        self.slots, self.u, self.corpus, self.depth = slots, u, corpus, depth
        self.log_prior = u.new_zeros(u.shape[:-1])

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site) or is_derived(site):
            return
        if has_particles := self.u.dim() == 3:
            self._add_plate(site)
        if (given := self.corpus.get(site["name"])) is not None:
            site["value"] = as_particles(given, site, self.depth) if has_particles else given
        if (slot := self.slots.get(site["name"])) is None:
            return
        own, at = slot.unflatten(self.u), slot.at  # `at` is the documents' dimension in `own`
        if has_particles:
            at = 1 + self.depth + slot.dim
            own = own.reshape(len(own), *[1] * (at - 1 - slot.at), *slot.shape)
        base, inner, outer = slot.form(site, own)
        site["value"] = value = inner(own)  # if it were `done`, pyro.markov would lose track of it
        for transform in outer:
            site["value"] = transform(site["value"])
        if slot.is_noise:
            self.log_prior = self.log_prior + standard_log_prob(self.u[..., slot.place])
            return
        terms = [inner.log_abs_det_jacobian(own, value)]
        if not slot.is_enumerated:
            terms.append(base.log_prob(value))
        if has_mask(site):
            mask, padding = mask_of(site), standard_log_prob(own[..., None])
            terms = [each.where(extended(mask, each.dim()), 0) for each in terms]
            terms.append(padding.where(~extended(mask, padding.dim()), 0))
        for each in terms:
            self._add(each, at)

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
