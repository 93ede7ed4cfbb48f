"""The NoRBERT paper's guide for a GMVAE: eq. 3, and for a conditional one appendix A."""

import pyro
import torch
from pyro.distributions import Normal
from torch import nn

from ppl_models.data.rows import Rows
from ppl_models.errors import InputError
from ppl_models.models.gmvae import GMVAE
from ppl_models.models.parameters import follow, register
from ppl_models.nets.mlp import loc_and_scale
from ppl_models.nets.pca import pca_posterior


class GMVAEGuide(nn.Module):
    """Its networks have the model's size. q(y | w, z) is exact, so it needs no site."""

    model: GMVAE

    def __init__(self, model: GMVAE) -> None:
        super().__init__()
        if not isinstance(model, GMVAE):
            raise InputError(f"GMVAEGuide is a guide for GMVAE, not {type(model).__name__}.")
        vars(self)["model"] = model
        self.w_encoder = model.mlp(model.dim + model.h_for_w, 2 * model.w_dim)
        self.z_encoder = model.mlp(model.dim + model.h_for_z, 2 * model.z_dim)
        self.linear = nn.Linear(model.dim, model.z_dim, bias=False) if model.from_pca else None
        self.to(model.device).start()

    def forward(self, batch: Rows) -> None:
        """q(w | x) q(z | x)"""
        follow(self.model, self)
        register(self)
        x, (h_w, h_z) = self.model.standard(batch.x), self.model.conditions(batch)
        loc, scale = loc_and_scale(self.z_encoder(x, h_z))
        if self.linear is not None:
            loc = loc + self.linear(x)
        with pyro.plate("vectors", len(batch)):
            pyro.sample("w", Normal(*loc_and_scale(self.w_encoder(x, h_w))).to_event(1))
            pyro.sample("z", Normal(loc, scale).to_event(1))

    @torch.no_grad()
    def start(self) -> None:
        """Become the posterior of the model's linear part. `fit` calls this after `start_from`."""
        if self.linear is not None and self.model.linear is not None:
            to_z, scale = pca_posterior(self.model.linear.weight, self.model.log_variance.exp())
            self.linear.weight.copy_(to_z)
            self.z_encoder.clear()
            self.z_encoder.last.bias[self.model.z_dim :] = scale.log()
