"""What a GMVAE and its guide make of a batch of vectors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_models.data.rows import Rows
from ppl_models.infer.moments import guide_moments
from ppl_models.infer.traces import Guide, exactly, run_sites, values_of
from ppl_models.models.gmvae import GMVAE, responsibilities
from ppl_models.models.options import Output

_DRAWS = 16


class Health(NamedTuple):
    """Whether a GMVAE has collapsed."""

    explained_variance: float | None  # by reconstructions from a draw of z; None if there is none
    components_in_use: int


@torch.no_grad()
def reconstruct(model: GMVAE, guide: Guide, batch: Rows, output: Output) -> Tensor:
    if output == "mean":
        return model.p_x(guide_moments(guide, batch, _DRAWS)["z"].mean).mean
    p_x = model.p_x(run_sites(guide, batch)["z"]["value"])
    return p_x.sample() if output == "noisy" else p_x.mean


@torch.no_grad()
def component_shares(model: GMVAE, guide: Guide, batch: Rows) -> Tensor:
    """[vectors, components]: eq. 3c, averaged over the guide's draws."""
    drawn: Any = values_of(run_sites(guide, batch, _DRAWS))
    return responsibilities(model.p_z(drawn["w"], model.conditions(batch)[1]), drawn["z"]).mean(0)


def health(model: GMVAE, guide: Guide, batches: Iterable[Rows]) -> Health:
    """A component is in use if it has most of the responsibility for a tenth of its fair share.

    Components that are all alike would each have a fair share of the summed responsibility.
    """
    count, error, total, squares, owned = (
        0,
        *[torch.zeros((), dtype=torch.float64, device="cpu")] * 4,
    )
    for batch in batches:
        x = exactly(batch.x)
        error = error + (x - exactly(reconstruct(model, guide, batch, "sample"))).square().sum()
        count, total, squares = count + len(x), total + x.sum(0), squares + x.square().sum(0)
        owned = owned + (component_shares(model, guide, batch) > 0.5).sum(0).cpu()
    variation = (squares - total**2 / count).sum()
    in_use = int((owned >= count / len(owned) / 10).sum())
    return Health(float(1 - error / variation) if variation > 0 else None, in_use)
