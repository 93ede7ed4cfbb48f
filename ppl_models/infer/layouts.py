"""Where a latent's documents and sentences lie in its value, so that a network can fill it."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ppl_models.distributions.imitation import free_shape, to_support
from ppl_models.errors import InputError
from ppl_models.infer.mode import evaluating
from ppl_models.infer.structure import Structure, structure_of
from ppl_models.infer.traces import Program, Site, plates_of, run_sites
from ppl_models.settings import Settings


class Layout(Settings):
    """Of a latent's free numbers, before they are mapped onto its support.

    Attributes:
        shape: Theirs, for one document or one sentence.
        documents, sentences: Where those lie, counted from the right, or None if it has none.
        is_numbered: Whether it stands for a site for each step.
    """

    shape: list[int]
    documents: int | None
    sentences: int | None
    is_numbered: bool
    is_discrete: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def informs_later_sites(self) -> bool:
        is_whole = self.documents is not None and self.sentences is None and not self.is_numbered
        return is_whole and not self.is_discrete

    def arranged(self, numbers: Tensor) -> Tensor:
        """[..., documents, sentences, size], with those that it has -> as in the site."""
        return numbers.reshape((*numbers.shape[:-1], *self.shape)).movedim(*self._moves)

    def flattened(self, numbers: Tensor) -> Tensor:
        """The inverse of `arranged`."""
        moved = numbers.movedim(*self._moves[::-1])
        return moved.reshape(*moved.shape[: moved.dim() - len(self.shape)], self.size)

    @property
    def _moves(self) -> tuple[list[int], list[int]]:
        places = [each for each in (self.documents, self.sentences) if each is not None]
        return [*range(-len(self.shape) - len(places), -len(self.shape))], places


@torch.no_grad()
def layouts_of(model: Program, batch: Any) -> dict[str, Layout]:
    """Of the latents that a guide has to draw. Numbered steps have one, under their family."""
    with evaluating(model, None, 0):
        structure, sites = structure_of(model, batch), run_sites(model, batch)
    if not (names := structure.names("latent")):
        raise InputError("This model has no latents for a guide to sample, so its guide is None.")
    members, mask = Counter(structure.sites[name].family for name in names), structure.step_mask
    layouts = {}
    for name in names:
        family = structure.sites[name].family
        is_numbered = family != name and (mask is None or members[family] == mask.shape[-1])
        layouts[family if is_numbered else name] = _layout(sites[name], structure, is_numbered)
    return layouts


def _layout(site: Site, structure: Structure, is_numbered: bool) -> Layout:
    prior, level = site["fn"], structure.sites[site["name"]].level
    try:
        transform = to_support(prior)
    except NotImplementedError:
        raise InputError(
            f'No guide can be built for "{site["name"]}", on {prior.support}. Have the model '
            "enumerate it, or write the guide yourself."
        ) from None
    shape = free_shape(prior, transform)
    event_dims, documents, sentences = len(shape) - len(prior.batch_shape), None, None
    if level != "corpus":
        documents = structure.plate.dim - event_dims
        steps = None if structure.step_mask is None else structure.step_mask.shape[-1]
        inner = [
            e.dim for e in plates_of(site) if e.name != structure.plate.name and e.size == steps
        ]
        if inner:
            sentences = inner[0] - event_dims
        elif level == "step" and prior.event_shape[:1] == (steps,) and not is_numbered:
            sentences = -event_dims
    return Layout(
        shape=[shape[at] for at in range(-len(shape), 0) if at not in (documents, sentences)],
        documents=documents,
        sentences=sentences,
        is_numbered=is_numbered,
        is_discrete=transform is None,
    )
