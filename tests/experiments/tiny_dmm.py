"""A model with the interface of Pyro's example dmm.py, which is not in its package."""

import pyro
import torch
from pyro.contrib.examples import polyphonic_data_loader as poly  # noqa: F401
from pyro.distributions import Bernoulli, Normal
from torch import nn


class DMM(nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.emitter = nn.ModuleDict({"lin_hidden_to_input": nn.Linear(1, 88)})
        self.encoder = nn.Linear(88, 1)

    def model(self, rolls, backwards, mask, lengths):
        pyro.module("dmm", self)
        z = torch.zeros(len(rolls), 1)
        with pyro.plate("chorales", len(rolls)):
            for t in range(rolls.shape[1]):
                z = pyro.sample(f"z_{t}", Normal(z, 1).mask(mask[:, t, None] > 0).to_event(1))
                keys = Bernoulli(logits=self.emitter.lin_hidden_to_input(z))
                pyro.sample(f"x_{t}", keys.mask(mask[:, t, None] > 0).to_event(1), obs=rolls[:, t])

    def guide(self, rolls, backwards, mask, lengths):
        pyro.module("dmm", self)
        with pyro.plate("chorales", len(rolls)):
            for t in range(rolls.shape[1]):
                z = Normal(self.encoder(rolls[:, t]), 1)
                pyro.sample(f"z_{t}", z.mask(mask[:, t, None] > 0).to_event(1))
