"""Where a GMVAE's components start."""

import warnings

import torch
from torch import Tensor

_MOST_ROWS = 10_000
_PRIOR_ROWS = 5  # each component also has this many vectors from a standard normal


def start_mixture(z: Tensor, scale: Tensor, lengths: Tensor, components: int) -> Tensor:
    """[components, 2 z_dim]: the mean and log scale of each k-means cluster of the posteriors.

    z: the posteriors' means; scale: their scales; lengths: what a unit of each z is worth in x.
    """
    from sklearn.cluster import KMeans  # slow to import, and loading a run does not need it

    z = z[:: -(-len(z) // _MOST_ROWS)]
    means = KMeans(
        min(components, len(z)), n_init=3, random_state=int(torch.randint(2**31, [], device="cpu"))
    )
    with warnings.catch_warnings(action="ignore"):  # too few distinct points leave some empty
        labels = torch.as_tensor(means.fit_predict((z * lengths).cpu().numpy())).to(z.device)
    members = torch.nn.functional.one_hot(labels.long(), components).T.to(z)
    sizes = members.sum(1, keepdim=True)
    loc = members @ z / sizes.clamp(min=1)
    squares = members @ ((z - loc[labels]) ** 2 + scale**2)
    return torch.cat([loc, ((squares + _PRIOR_ROWS) / (sizes + _PRIOR_ROWS)).log() / 2], 1)
