"""The mean and standard deviation of each latent under any guide."""

from typing import Any, NamedTuple

import torch

from ppl_models.distributions.chain import MarkovChain
from ppl_models.infer.traces import Guide, Site, run_sites


class Moments(NamedTuple):
    mean: Any
    scale: Any


@torch.no_grad()
def guide_moments(guide: Guide, batch: Any, draws: int) -> dict[str, Moments]:
    """By site, each [documents, *event shape].

    They are exact for a site that depends on no other and whose distribution knows its moments.
    """
    sites = run_sites(guide, batch, draws)
    return {name: site_moments(site) for name, site in sites.items()}


def site_moments(site: Site) -> Moments:
    distribution, value = site["fn"], site["value"]
    if isinstance(distribution, MarkovChain):
        distribution = distribution.conditionals(value)
    try:
        mean, variance = distribution.mean, distribution.variance
    except NotImplementedError:
        return Moments(value.mean(0), value.std(0))
    # The law of total variance, over the draws of whatever the site depends on.
    return Moments(mean.mean(0), (variance.mean(0) + mean.var(0)).sqrt())
