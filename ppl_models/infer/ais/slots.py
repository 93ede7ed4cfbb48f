"""How one latent is written as real numbers, and where those lie in a document's vector x.

A Normal, or a chain of Normals, is written by its noise, so that its prior in x is standard normal
however its parents move it. A transform of another distribution is written as that one is. A latent
with a bounded support is mapped onto the real numbers. A masked element's place in x is only
padding: it is standard normal, and so adds nothing to p(x).
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import ComposeTransform, Distribution, Transform, identity_transform

from ppl_models.distributions.masked import without_masks
from ppl_models.distributions.noise import from_noise, has_noise_form
from ppl_models.distributions.support import REAL, declares_its_support, support_of, unwrapped
from ppl_models.errors import InputError
from ppl_models.infer.ais.supports import Held, Stretch, onto_support, reach
from ppl_models.infer.traces import Site


class CannotAnneal(InputError):
    """A latent has no coordinates in which a chain could move."""


class NothingToAnneal(CannotAnneal):
    """Each latent is summed out or belongs to the corpus, so importance sampling does as well."""


class Form(NamedTuple):
    """A site's value is outer(inner(u)), where inner(u) is a draw from `base`."""

    base: Distribution
    inner: Transform
    outer: list[Transform]

    @property
    def transform(self) -> Transform:
        return ComposeTransform([self.inner, *self.outer])


class Slot(NamedTuple):
    """`shape` is that of all documents' numbers, with the documents' own dimension at `at`."""

    place: slice
    shape: torch.Size
    at: int
    dim: int  # that of the documents' plate, counted from the right
    is_enumerated: bool  # whether its prior has a case for each state of an enumerated site
    is_noise: bool
    is_bounded: bool
    is_stretched: bool = False  # whether `Stretch` lies between x and its numbers

    @classmethod
    def of(cls, site: Site, plate: Any, start: int, is_enumerated: bool) -> "Slot":
        """For a site that was run with no particles, whose numbers begin at `start`."""
        distribution, value = without_masks(site["fn"]), site["value"]
        at = len(distribution.batch_shape) + plate.dim
        base, _ = unwrapped(distribution)
        is_noise = has_noise_form(base, value) and not is_enumerated
        support = support_of(distribution, value)
        slot = cls(slice(0), value.shape, at, plate.dim, is_enumerated, is_noise, support != REAL)
        try:
            if slot.is_bounded and not declares_its_support(distribution):
                raise NotImplementedError
            form = slot.form(site, value)
        except NotImplementedError:
            raise CannotAnneal(
                f'Annealing moves each latent along a gradient, and cannot move "{site["name"]}", '
                f"a {type(distribution).__name__} on {support}. If it is discrete, have the model "
                'enumerate it. Otherwise use the estimator "is".'
            ) from None
        shape = torch.Size(form.transform.inverse_shape(value.shape))
        return slot._replace(
            place=slice(start, start + shape.numel() // plate.size),
            shape=shape,
            is_stretched=not is_noise and (form.inner is not identity_transform or _is_heavy(base)),
        )

    def form(self, site: Site, like: Tensor) -> Form:
        """In the run that the site is from. `like` is any tensor of a draw's shape."""
        whole = without_masks(site["fn"])
        base, outer = (whole, []) if self.is_enumerated else unwrapped(whole)
        noise = from_noise(base, like) if self.is_noise else None
        return Form(base, noise or onto_support(base), outer)

    def reach(self, site: Site, tolerance: float) -> tuple[float, float]:
        """The ends between which the map onto its support does not round a value onto an edge."""
        if not self.is_bounded:
            return -math.inf, math.inf
        form = self.form(site, site["value"])
        onto = ComposeTransform(form.outer) if self.is_noise else form.transform
        return reach(onto, site["value"].new_zeros(self.shape), tolerance)

    def drawing(self, site: Site, like: Tensor, ends: tuple[float, float]) -> Transform:
        """From its part of x to its value, for a guide. `ends` are those of `reach`."""
        _, inner, outer = self.form(site, like)
        held = [Held(*ends)] if self.is_bounded else []
        if self.is_noise:
            return ComposeTransform([inner, *held, *outer])
        stretch = [Stretch()] if self.is_stretched else []
        return ComposeTransform([*stretch, *held, inner, *outer])

    def unflatten(self, x: Tensor) -> Tensor:
        """[..., documents, all sites' numbers] -> [..., *shape]"""
        own = [*self.shape[: self.at], *self.shape[self.at + 1 :]]
        lead = x.dim() - 2
        return x[..., self.place].reshape(*x.shape[:-1], *own).movedim(lead, lead + self.at)

    def flatten(self, own: Tensor) -> Tensor:
        """[..., *shape] -> [..., documents, this site's numbers]"""
        lead = own.dim() - len(self.shape)
        return own.movedim(lead + self.at, lead).reshape(*own.shape[:lead], self.shape[self.at], -1)


def _is_heavy(distribution: Distribution) -> bool:
    """Whether its tails are so long that it has no variance, as a Cauchy's are."""
    try:
        return not distribution.variance.isfinite().all()
    except NotImplementedError:
        return False
