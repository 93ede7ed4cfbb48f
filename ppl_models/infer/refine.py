"""Refinement: SVI on each document's own variational parameters, starting from a guide's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from pyro.distributions import Independent, MaskedDistribution, Normal, TransformedDistribution
from pyro.distributions.transforms import AffineTransform
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.forms import is_normal
from ppl_models.distributions.masked import own_mask
from ppl_models.distributions.padded import Padded
from ppl_models.distributions.support import REAL, support_of
from ppl_models.errors import InputError
from ppl_models.infer.check.sites import guide_takes_particles
from ppl_models.infer.mode import device_of, frozen
from ppl_models.infer.structure import structure_of
from ppl_models.infer.terms import as_scored, log_joint
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
    guide_moments,
    latents_of,
    log_density,
    run_sites,
    values_of,
)
from ppl_models.seeding import seeded

_DRAWS = 64  # for the guide's moments
# In the guide's standard deviations, so that they suit any model:
_MOST_RATE = 0.3
_SMALL_GRADIENT = 1.0  # nats. Adam would take as long a step for a gradient that is only noise


class NothingToRefine(InputError):
    """No latent of the guide can be shifted and stretched."""


class Moves(Messenger):
    """Around `guide`, for this batch, it shifts and stretches each element of each latent.

    For a mean-field Normal, that frees every mean and scale. Any other guide keeps its
    dependencies and the shape of its distributions. A latent of the corpus, outside `plate`, must
    not be fitted to the documents that are being scored.
    """

    def __init__(self, guide: Guide, batch: Any, plate: Any) -> None:
        super().__init__()
        with seeded(0, device_of(guide)):  # so that looking does not move the stream
            vectorized = guide_takes_particles(guide, batch)
        moments, self.plate = guide_moments(guide, batch, _DRAWS, vectorized), plate
        self.moments = {
            name: moments[name]
            for name, site in as_scored(latents_of(run_sites(guide, batch)), plate).items()
            if support_of(site["fn"], site["value"]) == REAL
        }
        self.shifts, self.log_stretches = (
            {
                name: torch.zeros_like(mean).requires_grad_()
                for name, (mean, _) in self.moments.items()
            }
            for _ in range(2)
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        """In this block the moves take no gradient."""
        live = self.shifts, self.log_stretches
        self.shifts, self.log_stretches = (
            {name: each.detach() for name, each in moves.items()} for moves in live
        )
        try:
            yield
        finally:
            self.shifts, self.log_stretches = live

    def _pyro_sample(self, site: Site) -> None:
        if (name := site["name"]) in self.moments:
            (mean, scale), stretch = self.moments[name], self.log_stretches[name].exp()
            scale = scale.nan_to_num(posinf=1.0)  # a heavy tail has no variance
            offset = mean + scale * self.shifts[name] - stretch * mean
            site["fn"] = _moved(site["fn"], offset, stretch)


def refined(model: Program, guide: Guide, batch: Any, steps: int) -> Guide:
    """Adam on the ELBO, at a falling rate. No weight of the model or the guide changes."""
    with frozen(model, guide), torch.enable_grad():
        if not (moves := Moves(guide, batch, structure_of(model, batch).plate)).shifts:
            raise NothingToRefine(
                "refine moves a document's latents whose support is all real numbers, and this "
                "guide has none."
            )
        moved, own = moves(guide), [*moves.shifts.values(), *moves.log_stretches.values()]
        adam = torch.optim.Adam(own, betas=(0.5, 0.99), eps=_SMALL_GRADIENT)
        for step in range(steps):
            adam.param_groups[0]["lr"] = _MOST_RATE * (1 - step / steps)
            adam.zero_grad()
            _loss(model, moves, moved, batch).backward(inputs=own)
            adam.step()
    return moved


def _loss(model: Program, moves: Moves, moved: Guide, batch: Any) -> Tensor:
    """The negative ELBO, with a gradient through the draws alone (Roeder et al., 2017).

    Its noise vanishes as the guide nears the posterior, so a good guide is left where it is.
    """
    q = latents_of(run_sites(moved, batch))
    log_q = log_density(own := as_scored(q, moves.plate), moves.plate)
    with moves.held(), suppress(KeyError, NotImplementedError):  # a flow may have no inverse
        if len(own) == len(moves.shifts):  # else some site is made from others, as in an autoguide
            again = run_sites(moved, batch, given=values_of(q))
            log_q = log_density({name: again[name] for name in own}, moves.plate)
    return (log_q - sum(log_joint(model, batch, values_of(q)))).sum()


def _moved(distribution: Any, offset: Tensor, stretch: Tensor) -> Distribution:
    """That of offset + stretch * z. It keeps any form that the closed KL and SMC recognise."""
    if type(distribution) is MarkovChain:
        sizes = [distribution.context.shape[-1], offset.shape[-1], stretch.shape[-1]]

        def step(z_previous: Tensor, context: Tensor) -> Distribution:
            own, *move = context.split(sizes, -1)
            return _moved(distribution.step(z_previous, own), *move)

        context = MarkovChain.join(distribution.context, offset, stretch)
        return MarkovChain(step, distribution.start, context, distribution.sentence_mask)
    if type(distribution) is Padded:
        return Padded(_moved(distribution.base, offset, stretch), distribution.sentence_mask)
    if isinstance(distribution, torch.distributions.Independent):
        base = _moved(distribution.base_dist, offset, stretch)
        return Independent(base, distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, MaskedDistribution):  # the move's Jacobian must be masked too
        base = _moved(distribution.base_dist, offset, stretch)
        return MaskedDistribution(base, own_mask(distribution, offset.device))
    if is_normal(distribution):
        return Normal(offset + stretch * distribution.loc, stretch * distribution.scale)
    move = AffineTransform(offset, stretch, len(distribution.event_shape), cache_size=1)
    return TransformedDistribution(distribution, move)
