"""What a GMVAE and its guide make of a batch of vectors."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ppl_models.data.vectors import Rows
from ppl_models.errors import InputError
from ppl_models.guides import GMVAEGuide
from ppl_models.infer.traces import Guide, as_float64, guide_moments, run_sites
from ppl_models.models.gmvae.config import Output
from ppl_models.run.clusters import responsibilities

_DRAWS = 16


class HasLikelihood(Protocol):
    """What this file needs of a GMVAE."""

    __call__: Any

    def p_x(self, z: Tensor) -> Any: ...


class Health(NamedTuple):
    """Whether a GMVAE has collapsed."""

    explained_variance: float | None  # by reconstructions from a draw of z; None if there is none
    components_in_use: int


@torch.no_grad()
def reconstruct(
    model: HasLikelihood, guide: Guide, batch: Rows, output: Output, in_a_plate: bool = False
) -> Tensor:
    if in_a_plate:
        _, z = (q.mean if output == "mean" else q.sample() for q in _posteriors(guide, batch))
    elif output == "mean":
        z = guide_moments(guide, batch, _DRAWS, vectorized=True)["z"].mean
    else:
        z = run_sites(guide, batch)["z"]["value"]
    return model.p_x(z).sample() if output == "noisy" else model.p_x(z).mean


def _posteriors(guide: Guide, batch: Rows) -> Any:
    """For a layer that is called in another program's plate, where its own cannot open."""
    if type(guide).forward is not GMVAEGuide.forward:
        raise InputError(
            f"A layer with the guide {type(guide).__name__} cannot run inside a pyro.plate. Call "
            "the network before the plate opens."
        )
    return guide.posteriors(batch)


def component_shares(model: Any, guide: Guide, batch: Rows) -> Tensor:
    """[vectors, components]: eq. 3c, averaged over the guide's draws."""
    return responsibilities(model, guide, batch, _DRAWS)


def health(model: HasLikelihood, guide: Guide, batches: Iterable[Rows]) -> Health:
    """A component is in use if it has most of the responsibility for a tenth of its fair share.

    Components that are all alike would each have a fair share of the summed responsibility.
    """
    count, error, total, squares, owned = (
        0,
        *[torch.zeros((), dtype=torch.float64, device="cpu")] * 4,
    )
    for batch in batches:
        x = as_float64(batch.x)
        error = error + (x - as_float64(reconstruct(model, guide, batch, "sample"))).square().sum()
        count, total, squares = count + len(x), total + x.sum(0), squares + x.square().sum(0)
        owned = owned + (component_shares(model, guide, batch) > 0.5).sum(0).cpu()
    variation = (squares - total**2 / count).sum()
    in_use = int((owned >= count / len(owned) / 10).sum())
    return Health(float(1 - error / variation) if variation > 0 else None, in_use)
