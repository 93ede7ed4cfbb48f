"""Probabilistic PCA in closed form (Tipping and Bishop, 1999): x = W z + noise."""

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


def pca_posterior(W: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix that takes x to E[z | x], and the scales of the best diagonal Normal."""
    M = W.T @ W + variance * torch.eye(W.shape[1], device=W.device)
    return torch.linalg.solve(M, W.T), (variance / M.diag()).sqrt()
