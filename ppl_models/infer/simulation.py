"""Draw documents from any model, with the latents that made them.

A model may do so itself, by a method `simulate`. For any other, a given document is the template.
The model's draws take the places of the numbers that it observes there, and the rest stays: its
length, its masks and its covariates. The new document is then collated again, since `collate` may
compute more from it, such as a reversed copy for the guide.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.arrays import arrays_in, with_arrays
from ppl_models.infer.masks import element_mask
from ppl_models.infer.mode import collated, device_of
from ppl_models.infer.structure import structure_of
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
    Sites,
    as_float64,
    documents_plate,
    is_derived,
    is_factor,
    is_in,
    latents_of,
    run_sites,
    values_of,
)
from ppl_models.protocol import Model, optional_method

# What a program may raise if a length or an index in its batch is replaced by another number.
_REJECTS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


class Simulated(NamedTuple):
    """One document from the model.

    Attributes:
        batch: Of that document alone.
        latents: Its own, with those that the model enumerates.
        corpus: The guide's draw of the corpus's latents, under which the document was made.
        document: What `collate` made the batch from, or None if only the batch is known.
    """

    batch: Any
    latents: dict[str, Tensor]
    corpus: dict[str, Tensor]
    document: Any = None


@torch.no_grad()
def simulated(
    model: Model, guide: Guide, templates: Any, *, for_the_guide: bool = True
) -> Iterator[Simulated]:
    """A new document for each template, and each under its own draw of the corpus's latents.

    Args:
        for_the_guide: Whether all that the guide reads in a batch must be of the new document.
            If not, that is certain only for what the model reads.
    """
    device, simulate = device_of(model, guide), optional_method(model, "simulate")
    first = collated(model, templates[:1], device)
    plate, latents = structure_of(model, first).plate, latents_of(run_sites(guide, first))
    shared = [name for name, site in latents.items() if not is_in(plate, site)]
    if simulate and not shared:
        yield from (Simulated(batch, dict(own), {}) for batch, own in simulate(templates))
        return
    for at, template in enumerate(templates):
        batch = collated(model, [template], device)
        drawn = run_sites(guide, batch) if shared else {}
        corpus = {name: drawn[name]["value"] for name in shared}
        if simulate:
            yield from _under(corpus, simulate, templates[at : at + 1])
        else:
            yield _Draw(model, batch, corpus, device).into(template, for_the_guide)


def _under(
    corpus: dict[str, Tensor], simulate: Callable[[Any], Iterable[Any]], templates: Any
) -> Iterator[Simulated]:
    with poutine.condition(data=corpus):
        made = list(simulate(templates))
    for batch, latents in made:
        own = {name: value for name, value in latents.items() if name not in corpus}
        yield Simulated(batch, own, {name: latents.get(name, corpus[name]) for name in corpus})


class _Draw:
    """Of every site of one document, in the shapes that a template's batch gives them."""

    def __init__(
        self, model: Model, batch: Any, corpus: dict[str, Tensor], device: torch.device
    ) -> None:
        self.model, self.batch, self.corpus, self.device = model, batch, corpus, device
        self.sites = _own_sites(_drawn_sites(model, batch, corpus))
        self.observed = {k: s for k, s in self.sites.items() if s["infer"].get("was_observed")}
        self.latents = values_of({k: s for k, s in self.sites.items() if k not in self.observed})
        for name, site in self.observed.items():
            _require_drawable(name, site)
        self.values = _joined(site["value"] for site in self.observed.values())
        self.exists = _joined(map(element_mask, self.observed.values())).bool()

    def into(self, template: Any, for_the_guide: bool) -> Simulated:
        """The draws go into the document, or else into its batch, as for a text's word counts."""
        sources = self._sources(template, self._collated)
        if self._first_without(sources) is None:
            document = self._written(template, sources)
            return self._verified(self._collated(document), document)
        sources = self._sources(self.batch, lambda batch: batch)
        if name := self._first_without(sources):
            _refuse(f'its site "{name}" observes something that is computed from the data')
        if for_the_guide and not _is_all_observed(self.batch, sources):
            _refuse(
                "its collate computes what it observes, and also gives the guide other things, "
                "which may have to change with that"
            )
        return self._verified(self._written(self.batch, sources), None)

    def _collated(self, document: Any) -> Any:
        return collated(self.model, [document], self.device)

    def _run(self, batch: Any) -> Sites:
        return _own_sites(run_sites(self.model, batch, given=self.corpus | self.latents))

    def _sources(self, holder: Any, as_batch: Callable[[Any], Any]) -> dict[int, Tensor]:
        """For each array that is observed, each observed number's place in it, or else -1."""
        sources: dict[int, Tensor] = {}
        for at, array in enumerate(arrays_in(holder)):
            if array is None or not array.numel() or self._first_without(sources) is None:
                continue
            try:
                with pyro.validation_enabled(False):
                    places = self._places_in(array, holder, at, as_batch)
            except _REJECTS:  # the round trip would show if the array was needed
                continue
            if (places >= 0).any():
                sources[at] = places
        return sources

    def _places_in(
        self, array: Tensor, holder: Any, at: int, as_batch: Callable[[Any], Any]
    ) -> Tensor:
        """Fill the array with its places, counted from 1, and see which the model observes.

        They are written a digit at a time, so that any dtype holds them. Whole numbers may index
        a table, so their digits are only 0 and 1.
        """

        def observed(filling: Tensor) -> Tensor:
            sites = self._run(as_batch(with_arrays(holder, {at: filling.double()})))
            return _joined(sites[name]["value"] for name in self.observed)

        base, size = 256 if array.is_floating_point() else 2, array.numel()
        numbers = torch.arange(1, size + 1, device="cpu")
        blank, found, unit = observed(0 * numbers), torch.zeros_like(self.values), 1
        while unit <= size:
            found += unit * (observed(numbers // unit % base) - blank)
            unit *= base
        is_place = (found == found.round()) & (found >= 1) & (found <= size)
        return found.where(is_place, 0).long() - 1

    def _first_without(self, sources: Mapping[int, Tensor]) -> str | None:
        """The first site that observes a number with no source."""
        is_missing = self.exists.clone()
        for places in sources.values():
            is_missing &= places < 0
        parts = is_missing.split([site["value"].numel() for site in self.observed.values()])
        return next((k for k, part in zip(self.observed, parts, strict=True) if part.any()), None)

    def _written(self, holder: Any, sources: Mapping[int, Tensor]) -> Any:
        arrays: list[Any] = arrays_in(holder)
        new = {at: _joined([arrays[at]]) for at in sources}
        for at, places in sources.items():
            is_used = self.exists & (places >= 0)
            new[at][places[is_used]] = self.values[is_used]
        return with_arrays(holder, new)

    def _verified(self, batch: Any, document: Any) -> Simulated:
        """The new batch must give each site the value that was drawn, and its density then."""
        again = self._run(batch)
        for name, drawn in self.sites.items():
            if name not in again or not _has_the_value(again[name], drawn):
                _refuse(f'its site "{name}" does not observe the data as it is')
        for name, site in again.items():
            if name not in self.sites or not _has_the_density(site, self.sites[name]):
                _refuse(
                    f'the distribution of its site "{name}" reads observed data from the batch, '
                    "and not from what pyro.sample returns"
                )
        return Simulated(batch, self.latents, self.corpus, document)


def _drawn_sites(model: Program, batch: Any, corpus: Mapping[str, Tensor]) -> Sites:
    try:
        sites = run_sites(poutine.uncondition(model), batch, given=corpus)
    except NotImplementedError:
        for name, site in run_sites(model, batch, given=corpus).items():
            try:
                site["fn"].sample()
            except NotImplementedError:
                _refuse(f'the distribution of its site "{name}" has no sampler')
        raise
    # A derived site counts as observed, so `uncondition` has made it look like a latent.
    return {k: site for k, site in sites.items() if not is_derived(site | {"is_observed": True})}


def _own_sites(sites: Sites) -> Sites:
    plate = documents_plate(sites)
    return {name: site for name, site in sites.items() if is_in(plate, site)}


def _require_drawable(name: str, site: Site) -> None:
    drawn, given = site["value"].shape, site["infer"]["obs"].shape
    if is_factor(site):
        _refuse(f'its site "{name}" is a pyro.factor, which gives a density but no draws')
    if drawn.numel() != given.numel():
        _refuse(
            f'the distribution of its site "{name}" has the shape {[*drawn]}, and the data '
            f"{[*given]}"
        )


def _joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([as_float64(part).flatten() for part in parts])


def _is_all_observed(batch: Any, sources: Mapping[int, Tensor]) -> bool:
    counts = {at: len(places[places >= 0].unique()) for at, places in sources.items()}
    arrays = enumerate(arrays_in(batch))
    return all(array is not None and array.numel() == counts.get(at, 0) for at, array in arrays)


def _has_the_value(site: Site, drawn: Site) -> bool:
    def existing(each: Site) -> Tensor:
        return _joined([each["value"]])[element_mask(each).flatten().cpu()]

    return torch.equal(existing(site), existing(drawn))


def _has_the_density(site: Site, drawn: Site) -> bool:
    ours, theirs = (
        scale_and_mask(each["fn"].log_prob(drawn["value"]), mask=each["mask"])
        for each in (site, drawn)
    )
    return torch.allclose(ours, theirs, atol=1e-5, equal_nan=True)


def _refuse(cause: str) -> NoReturn:
    raise InputError(
        f"A document cannot be drawn from this model: {cause}. Give the model a method "
        "simulate(documents), which yields a batch of one new document and its latents for each."
    ) from None
