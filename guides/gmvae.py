"""The NoRBERT paper's guide for a GMVAE: eq. 3, and for a conditional one appendix A."""

from typing import Any

import pyro
import torch
from pyro.distributions import Normal
from torch import nn

from ppl_models.data.vectors import Rows
from ppl_models.errors import InputError
from ppl_models.infer.mode import SelfRegistering, follow


class GMVAEGuide(SelfRegistering):
    """q(w | x) q(z | x), with networks of the model's size. q(y | w, z) is exact, and has no site.

    Args:
        model: A `GMVAE`.

    Examples:
        >>> mixture = ppl.GMVAE(8)
        >>> ppl.check_guide(mixture, ppl.guides.GMVAEGuide(mixture), mixture.collate(vectors[:4]))
        The guide passes. KL: w in closed form, z by Monte Carlo. SMC does not take it.
    """

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not hasattr(model, "w_dim"):
            raise InputError(f"GMVAEGuide is a guide for GMVAE, not {type(model).__name__}.")
        vars(self)["model"] = model
        self.w_encoder = model.mlp(model.dim + model.h_for_w, 2 * model.w_dim)
        self.z_encoder = model.mlp(model.dim + model.h_for_z, 2 * model.z_dim)
        self.linear = nn.Linear(model.dim, model.z_dim, bias=False) if model.from_pca else None
        self.to(model.device).start()

    def forward(self, batch: Rows) -> None:
        q_w, q_z = self.posteriors(batch)
        with pyro.plate("vectors", len(batch)):
            pyro.sample("w", q_w)
            pyro.sample("z", q_z)

    def posteriors(self, batch: Rows) -> tuple[Any, Any]:
        """q(w | x) and q(z | x)"""
        follow(self.model, self)
        x, (h_w, h_z) = self.model.standard(batch.x), self.model.conditions(batch)
        q_w = Normal(*self.w_encoder.gaussian(x, h_w)).to_event(1)
        loc, scale = self.z_encoder.gaussian(x, h_z)
        return q_w, Normal(loc if self.linear is None else loc + self.linear(x), scale).to_event(1)

    @torch.no_grad()
    def start(self) -> None:
        """Become the posterior of the model's linear part. `fit` calls this after `start_from`."""
        if self.linear is not None and self.model.linear is not None:
            to_z, scale = self.model.linear_posterior()
            self.linear.weight.copy_(to_z)
            self.z_encoder.clear()
            self.z_encoder.last.bias[self.model.z_dim :] = scale.log()
