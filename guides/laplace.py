"""A Gaussian that is fitted to each document's posterior when it is asked for."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import Normal, TransformedDistribution, constraints
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import ReshapeTransform, Transform

from ppl_models.data.items import digest_of
from ppl_models.errors import InputError
from ppl_models.infer.ais.annealing import START_DRAWS, searching
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import effort_for
from ppl_models.infer.ais.gaussian import fit_gaussian
from ppl_models.infer.ais.slots import Slot
from ppl_models.infer.ais.supports import IN_A_DRAW
from ppl_models.infer.masks import has_mask
from ppl_models.infer.mode import collated, device_of, in_mode, map_tensors, modules_among
from ppl_models.infer.terms import log_joint
from ppl_models.infer.traces import Site, is_flat, run_sites, values_of
from ppl_models.seeding import seeded

_KEPT = 16  # fits, beside those of the latest batch


class _Fit(NamedTuple):
    """x = mean + root u, with a lower triangular root. Each is for one document, or a batch."""

    mean: Tensor
    root: Tensor
    inverse: Tensor  # of `root`
    slots: dict[str, Slot]


class _Kept(NamedTuple):
    """A document's fit, with one draw from it and the model's log-density there at the time."""

    fit: _Fit
    draw: dict[str, Tensor]
    log_p: Tensor


class Laplace(nn.Module):
    """A Gaussian with full covariance over the prior's noise. It has no weights to train.

    For each document it searches for the posterior by Gauss-Newton, as the estimator "ais" does
    before it anneals. That costs HT-HVAE a few passes of the decoder, so use it to study a
    posterior or to judge another guide, and not on a whole corpus. It draws the model's own sites
    in the model's order, each given those before it. A bounded latent is Gaussian once it is mapped
    onto the real numbers. It keeps its latest fits, and fits again when the model has changed.

    Args:
        model: Any model whose latents are continuous or enumerated, and are in no inner plate.

    Examples:
        >>> toy = ppl.LinearGaussian(dense=True)
        >>> scores = ppl.Run(toy, ppl.guides.Laplace(toy)).evaluate(toy.sample(2))
        >>> abs(scores.elbo - scores.exact) < 0.01
        True
    """

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        vars(self)["model"] = model
        self._fits: dict[int, _Kept] = {}  # by document and weights, with the latest last

    def forward(self, batch: Any) -> None:
        """The model, with each latent's prior replaced by the Gaussian's conditional."""
        with pyro.poutine.block(), searching(self.model), in_mode(self.model, training=False):
            with seeded(0, device_of(self.model)):  # so that looking does not move the stream
                coordinates = Coordinates(self.model, batch)
            fit = _padded([self._fit(each) for each in self._documents(coordinates)], coordinates)
            ends = {
                name: slot.reach(coordinates.sites[name], IN_A_DRAW)
                for name, slot in coordinates.slots.items()
            }
        for key in [*self._fits][: -_KEPT - coordinates.documents]:
            del self._fits[key]
        with _Mirror(fit, ends):
            self.model(batch)

    def _documents(self, coordinates: Coordinates) -> Iterable[Any]:
        """A batch for each, so that a document's fit depends on no other."""
        batch, size = coordinates.batch, coordinates.documents
        if hasattr(batch, "documents"):
            device = device_of(self.model)
            return (collated(self.model, [each], device) for each in batch.documents)
        if size == 1:
            return [batch]
        if isinstance(batch, Tensor | tuple | dict):
            return (map_tensors(itemgetter(slice(at, at + 1)), batch) for at in range(size))
        raise InputError(
            "Laplace fits each document alone, so the batch must be made of tensors with a row "
            "for each, or have the attribute documents."
        )

    def _fit(self, batch: Any) -> _Fit:
        """The kept one, if the model's weights have the same sums and its density is the same."""
        model = self.model
        with seeded(0, device_of(model)):
            values = values_of(run_sites(model, batch))
            sums = [each.sum() for each in modules_among(model).state_dict().values()]
            key = digest_of([sums, values, getattr(batch, "documents", batch)])
        kept = self._fits.pop(key, None)
        with seeded(0, device_of(model)):
            if kept is None or not torch.equal(kept.log_p, _log_p(model, batch, kept.draw)):
                kept = _fitted(model, batch)
        self._fits[key] = kept
        return kept.fit


def _log_p(model: Any, batch: Any, latents: dict[str, Tensor]) -> Tensor:
    with seeded(0, device_of(model)):
        return torch.stack(log_joint(model, batch, latents))


def _fitted(model: Any, batch: Any) -> _Kept:
    coordinates = Coordinates(model, batch)
    if not is_flat(coordinates.sites):
        raise InputError("Laplace takes no model that has a plate within a document.")
    if shared := coordinates.runner.corpus_latents:
        raise InputError(f'Laplace fits each document alone, and "{shared[0]}" is the corpus\'s.')
    if masked := [name for name in coordinates.slots if has_mask(coordinates.sites[name])]:
        raise InputError(f'Laplace takes no masked latent, such as "{masked[0]}". Use Padded.')
    start = coordinates.draws_from_prior(START_DRAWS, in_a_plate=False)
    gaussian, _ = fit_gaussian(coordinates, start, effort_for(coordinates))
    root = torch.linalg.cholesky(gaussian.covariance()[0])
    identity = torch.eye(len(root), dtype=root.dtype, device="cpu")
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    drawn = coordinates.latents(gaussian.colour(gaussian.noise(1)))
    draw = {name: value[0] for name, value in drawn.items()}
    like = next(iter(draw.values()))
    fit = _Fit(gaussian.mean[0].to(like), root.to(like), inverse.to(like), coordinates.slots)
    return _Kept(fit, draw, _log_p(model, batch, draw))


def _padded(fits: list[_Fit], coordinates: Coordinates) -> _Fit:
    """The documents' fits as the batch's. Padding is standard normal."""
    mean = fits[0].mean.new_zeros(len(fits), coordinates.size)
    root, inverse = (torch.diag_embed(torch.ones_like(mean)) for _ in range(2))
    every = torch.arange(coordinates.size, device=mean.device)
    for d, fit in enumerate(fits):
        own = (
            every[slot.place].view(slot.shape[1:])[tuple(map(slice, fit.slots[name].shape[1:]))]
            for name, slot in coordinates.slots.items()
        )
        at = torch.cat([each.flatten() for each in own])
        mean[d, at], root[d, at[:, None], at], inverse[d, at[:, None], at] = fit[:3]
    return _Fit(mean, root, inverse, coordinates.slots)


class _Mirror(Messenger):
    """It makes a guide of a model: the latents get the fit's distributions, and the rest hides."""

    def __init__(self, fit: _Fit, ends: dict[str, tuple[float, float]]) -> None:
        super().__init__()
        self.ends = ends
        self.fit, self.mean = fit, fit.mean  # the second is given the latents that have been drawn

    def _pyro_param(self, site: Site) -> None:
        site["stop"] = True

    def _pyro_sample(self, site: Site) -> None:
        if (slot := self.fit.slots.get(site["name"])) is None:
            site["stop"] = not site_is_subsample(site)
            return
        own, loc = slot.place, self.mean[..., slot.place]
        self.transform = slot.drawing(site, slot.unflatten(self.mean), self.ends[site["name"]])
        self.linear = _Linear(loc, self.fit.root[:, own, own], self.fit.inverse[:, own, own])
        steps = [self.linear, ReshapeTransform(loc.shape[-1:], slot.shape[1:]), self.transform]
        site["fn"] = TransformedDistribution(Normal(torch.zeros_like(loc), 1).to_event(1), steps)

    def _pyro_post_sample(self, site: Site) -> None:
        if (slot := self.fit.slots.get(site["name"])) is not None:
            u = self.linear.inv(slot.flatten(self.transform.inv(site["value"])))
            self.mean = self.mean + _times(self.fit.root[..., slot.place], u)


class _Linear(Transform):
    """loc + root u. MultivariateNormal would copy each document's matrix for every particle."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, loc: Tensor, root: Tensor, inverse: Tensor) -> None:
        super().__init__()
        self.loc, self.root, self.inverse = loc, root, inverse

    def _call(self, u: Tensor) -> Tensor:
        return self.loc + _times(self.root, u)

    def _inverse(self, x: Tensor) -> Tensor:
        return _times(self.inverse, x - self.loc)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.root.diagonal(0, -2, -1).log().sum(-1).expand(y.shape[:-1])


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """[documents, a, b], [..., documents, b] -> [..., documents, a]"""
    return torch.einsum("nab,...nb->...na", matrices, vectors)
