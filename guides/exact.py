"""The linear-Gaussian model's posterior, written as a guide."""

from typing import Any

import pyro
import torch
from pyro.distributions import MultivariateNormal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.distributions.chain import MarkovChain
from ppl_models.errors import InputError


class Exact(nn.Module):
    """Every importance weight under it is p(x). It has nothing to train.

    Args:
        model: A `LinearGaussian`.

    Examples:
        >>> toy = ppl.LinearGaussian()
        >>> round(ppl.Run(toy, ppl.guides.Exact(toy)).evaluate(toy.sample(3)).ess)
        32
    """

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not callable(getattr(model, "posterior", None)):
            raise InputError(f"Only LinearGaussian has an exact guide, not {type(model).__name__}.")
        vars(self)["model"] = model

    def forward(self, batch: Any) -> None:
        """p(z_t | x) prod_i p(z_i | z_{i-1}, z_t, x)"""
        width = batch.sentence_mask.shape[1]
        regressions = torch.stack([self._regressions(x, width) for x in batch.documents])
        regressions = regressions.to(batch.x)
        nothing = self.model.z_0.expand(len(batch), -1)
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample(
                "z_t", self.step(nothing, torch.cat([nothing, regressions[:, 0]], -1))
            )
            context = MarkovChain.join(z_t.unsqueeze(-2), regressions[:, 1:])
            pyro.sample("z", MarkovChain(self.step, self.model.z_0, context, batch.sentence_mask))

    def step(self, z_previous: Tensor, context: Tensor) -> Distribution:
        dim = z_previous.shape[-1]
        z_t, regression = context[..., :dim], context[..., dim:].unflatten(-1, (dim, -1))
        offset, slopes, scale_tril = regression.split([1, 2 * dim, dim], -1)
        loc = offset + slopes @ torch.cat([z_t, z_previous], -1)[..., None]
        return MultivariateNormal(loc[..., 0], scale_tril=scale_tril)

    def _regressions(self, x: Tensor, width: int) -> Tensor:
        """For z_t and each z_i: [offset, slopes on z_t and z_{i-1}, noise], flattened."""
        posterior, dim, n = self.model.posterior(x), self.model.local_dim, len(x) + 1
        root, at = posterior.scale_tril, torch.arange(n, device="cpu")

        def blocks(matrix: Tensor) -> Tensor:
            return matrix.view(n, dim, n, dim).transpose(1, 2)

        # u = mean + L e. With D the diagonal blocks of L, D e = D L^-1 (u - mean) is what the
        # blocks before leave unexplained, so the slopes on them are I - D L^-1.
        noise = blocks(root.contiguous())[at, at]
        unexplained = (torch.block_diag(*noise) @ root.inverse()).contiguous()
        slopes = -blocks(unexplained)
        parts = [
            (unexplained @ posterior.mean).view(n, dim, 1),
            slopes[at, 0] * (at > 0)[:, None, None],
            slopes[at, at - 1] * (at > 1)[:, None, None],
            noise,
        ]
        return torch.cat(parts, -1).flatten(1)[
            torch.arange(width + 1, device="cpu").clamp(max=n - 1)
        ]
