"""The mean and standard deviation of each latent under any guide."""

from typing import Any, NamedTuple

import pyro
import torch
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from ppl_models.distributions.normal_form import as_normal
from ppl_models.infer.terms import Guide, sample_sites


class Moments(NamedTuple):
    mean: Any
    scale: Any


@torch.no_grad()
def guide_moments(guide: Guide, batch: Any, draws: int) -> dict[str, Moments]:
    """By site, each [documents, *event shape]. Exact for a mean-field Normal, else from draws."""
    drawing = pyro.plate("draws", draws, dim=-2)(guide)
    trace = prune_subsample_sites(pyro.poutine.trace(drawing).get_trace(batch))
    return {name: _moments(site["fn"], site["value"]) for name, site in sample_sites(trace).items()}


def _moments(distribution: Any, value: Tensor) -> Moments:
    normal = as_normal(distribution, value)
    if normal is None:
        return Moments(value.mean(0), value.std(0))
    # The law of total variance, over the draws of whatever the site depends on.
    variance = normal.variance.mean(0) + normal.loc.var(0)
    return Moments(normal.loc.mean(0), variance.sqrt())
