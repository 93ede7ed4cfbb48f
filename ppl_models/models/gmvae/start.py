"""Where a GMVAE starts: probabilistic PCA (Tipping and Bishop, 1999), and k-means in its z."""

import warnings

import torch
from torch import Tensor

_LEAST_VARIANCE = 1e-4  # of standardised data


def fit_pca(x: Tensor, z_dim: int) -> tuple[Tensor, Tensor]:
    """The most likely W [dim, z_dim] and noise variance, for centred rows."""
    values, vectors = torch.linalg.eigh((x.T @ x).cpu().double() / len(x))
    values, vectors = values.flip(0), vectors.flip(1)[:, :z_dim]
    # With nothing left over, any variance under the least eigenvalue is as likely.
    variance = values[z_dim:].mean() if z_dim < len(values) else values[-1] / 2
    variance = variance.clamp(min=_LEAST_VARIANCE)
    W = vectors * (values[:z_dim] - variance).clamp(min=0).sqrt()
    return torch.nn.functional.pad(W, (0, z_dim - W.shape[1])).to(x), variance.to(x)


def width_keeping(x: Tensor, share: float) -> int:
    """The fewest principal components that hold this share of these centred rows' variance."""
    values = torch.linalg.eigvalsh((x.T @ x).cpu().double()).flip(0).clamp(min=0)
    return min(int((values.cumsum(0) < share * values.sum()).sum()) + 1, x.shape[1])


def pca_posterior(W: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix that takes x to E[z | x], and the scales of the best diagonal Normal."""
    M = W.T @ W + variance * torch.eye(W.shape[1], device=W.device)
    return torch.linalg.solve(M, W.T), (variance / M.diag()).sqrt()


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
