"""A model's latents as one unconstrained vector x for each document, and its density in x."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ppl_models.infer.ais.runs import Read, Runner, Values, joined
from ppl_models.infer.ais.supports import IN_A_DENSITY, IN_A_DRAW, Stretch
from ppl_models.infer.float64 import computing_as
from ppl_models.infer.masks import extended, has_mask, mask_of
from ppl_models.infer.structure import structure_of
from ppl_models.infer.traces import Guide, Program, Site, corpus_draws, draws_of, is_flat, run_sites


class Coordinates:
    """Of a model on one batch. Each x is [particles, documents, size].

    A latent's slot says how it is written as numbers u. If it is bounded or has heavy tails, u is
    `Stretch` of x, and otherwise it is x.

    Args:
        broadcasts: Whether the model is known to take particles.
        guide: What it enumerates is summed out, and it draws the latents of the corpus.

    Attributes:
        corpus: Draws of the latents of the corpus, which the particles are given in turn.
    """

    def __init__(
        self, model: Program, batch: Any, broadcasts: bool = False, guide: Guide | None = None
    ) -> None:
        self.model, self.batch = model, batch
        summed_out = [] if guide is None else structure_of(guide, batch).names("enumerated")
        self.runner = runner = Runner(model, batch, broadcasts, summed_out)
        self.sites, self.slots = runner.sites, runner.slots
        self.documents, self.size = runner.documents, runner.size
        self.has_standard_prior = all(slot.is_noise for slot in self.slots.values())
        self._stretches = any(slot.is_stretched for slot in self.slots.values())
        self.corpus = corpus_draws(guide or model, batch, runner.corpus_latents, 1, False)

    def log_joint(self, program: Program, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """log p(x, text), and that of each other observed site given those two."""
        found = self.map(self.runner.log_probs, program, x)
        log_p = found.pop("")
        if (self._stretched(x)[0] != self._inside(x)).any():  # only a gradient sees past an edge
            return self.with_gradient(program, x)[0], found
        return _or_impossible(log_p + self._stretched(x)[1]), found

    def with_gradient(
        self, program: Program, x: Tensor, hide: Collection[str] = ()
    ) -> tuple[Tensor, Tensor]:
        """log p(x, text) without the sites in `hide`, and its gradient in x."""
        read, chunk = partial(self.runner.log_probs, hide=hide), self.runner.chunk_of(program)
        parts = [self._with_gradient(read, program, *part) for part in self._split(x, chunk)]
        log_p, gradient = (torch.cat(each) for each in zip(*parts, strict=True))
        return _or_impossible(log_p), gradient.nan_to_num(0, 0, 0)

    def map(self, read: Read, program: Program, x: Tensor) -> dict[str, Tensor]:
        """Run the program at each x, and join what is read from the runs along the particles."""
        parts = self._split(self._inside(x), self.runner.chunk_of(program))
        return joined(torch.cat, [self.runner.read(read, program, *part) for part in parts])

    def latents(self, x: Tensor) -> dict[str, Tensor]:
        """The latents' values at each x, in the model's own precision and inside their supports."""
        runner, u = self.runner, self._stretched(x)[0].clamp(*self._reach(IN_A_DRAW))
        parts = self._split(u, runner.chunk)
        values = joined(torch.cat, [runner.read(runner.values, self.model, *e) for e in parts])
        return {name: each.to(self.sites[name]["value"].dtype) for name, each in values.items()}

    def draws_from_prior(self, count: int, in_a_plate: bool = True) -> Tensor:
        """Pyro refuses a second plate of particles, so a guide must do without `in_a_plate`."""
        dtype, device = self.runner.dtype, self.runner.device
        if self.has_standard_prior:
            return torch.randn(count, self.documents, self.size, dtype=dtype, device=device)
        vectorized = in_a_plate and self.runner.batching == "broadcast" and is_flat(self.sites)
        with computing_as(dtype):
            return self.draws_of(self.model, count, vectorized)

    def draws_of(self, program: Program, count: int, vectorized: bool) -> Tensor:
        """A guide's, as x."""
        drawn = draws_of(program, self.batch, count, vectorized, self._first_of_corpus)
        if vectorized:
            return self.of(drawn, count)
        return torch.stack([self.of({k: v[at] for k, v in drawn.items()}) for at in range(count)])

    def of(self, latents: Mapping[str, Tensor], particles: int | None = None) -> Tensor:
        """The x of these values. It has a first dimension only if they have `particles`."""
        given = {name: latents[name] for name in self.slots}
        with computing_as(self.runner.dtype):
            sites = run_sites(self.model, self.batch, particles, given | self._first_of_corpus)
            u = torch.cat([self._numbers_of(sites[name]) for name in self.slots], -1)
            u = u.nan_to_num(0).clamp(*self._edges)
        return torch.where(self._is_stretched, Stretch().inv(u), u)

    def _numbers_of(self, site: Site) -> Tensor:
        slot = self.slots[site["name"]]
        own = slot.form(site, site["value"]).transform.inv(site["value"])
        if has_mask(site):
            own = own.where(extended(mask_of(site), own.dim()), torch.randn_like(own))
        return slot.flatten(own)

    @property
    def _first_of_corpus(self) -> Values:
        return {name: draws[0] for name, draws in self.corpus.items()}

    def _split(self, x: Tensor, chunk: int) -> Iterator[tuple[Tensor, Values]]:
        """Some particles at a time, with their draws of the latents of the corpus."""
        for start in range(0, len(x), chunk):
            part = x[start : start + chunk]
            places = torch.arange(start, start + len(part), device="cpu")
            yield part, {name: draws[places % len(draws)] for name, draws in self.corpus.items()}

    def _with_gradient(
        self, read: Read, program: Program, x: Tensor, corpus: Values
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            inside = self._inside(x).detach().requires_grad_()
            log_p = self.runner.read(read, program, inside, corpus)[""]
            (slope,) = torch.autograd.grad(log_p.sum(), inside)
            if not self._stretches:
                return log_p.detach(), slope
            u, log_volume = self._stretched(x := x.detach().requires_grad_())
            (gradient,) = torch.autograd.grad((slope * u).sum() + log_volume.sum(), x)
        # Near an edge a density is a power of the distance, and so its logarithm is linear in u.
        # Beyond what floats can hold, that line goes on. One that does not fall would have no end.
        change = slope * (u - inside)
        tails = torch.where(u == inside, 0, torch.where(change < 0, change, -math.inf))
        return (log_p + log_volume + tails.sum(-1)).detach(), gradient

    def _stretched(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """u, and log |du/dx| summed over a document's numbers."""
        if not self._stretches:
            return x, torch.zeros_like(x[..., 0])
        stretch, own = Stretch(), x * self._is_stretched
        u = torch.where(self._is_stretched, stretch(own), x)
        return u, stretch.log_abs_det_jacobian(own, u).sum(-1)

    def _inside(self, x: Tensor) -> Tensor:
        """The nearest u at which the model can run."""
        return self._stretched(x)[0].nan_to_num(0).clamp(*self._edges)

    @cached_property
    def _is_stretched(self) -> Tensor:
        found = torch.zeros(self.size, dtype=torch.bool, device=self.runner.device)
        for slot in self.slots.values():
            found[slot.place] = slot.is_stretched
        return found

    @cached_property
    def _edges(self) -> tuple[Tensor, Tensor]:
        with computing_as(self.runner.dtype):
            return self._reach(IN_A_DENSITY)

    def _reach(self, tolerance: float) -> tuple[Tensor, Tensor]:
        """The lowest and the highest u, each [size], that the present precision can hold."""
        high = torch.full([self.size], math.inf, dtype=self.runner.dtype, device=self.runner.device)
        low = -high
        for name, slot in self.slots.items():
            if slot.is_stretched:
                low[slot.place], high[slot.place] = slot.reach(self.sites[name], tolerance)
        return low, high


def _or_impossible(log_p: Tensor) -> Tensor:
    """A point at which the model overflows or gives NaN counts as having no mass."""
    return log_p.where(log_p.isfinite(), -math.inf)
