"""HT-HVAE with a hidden Markov chain of discrete states under its sentence latents.

s_1 ~ p(s_1), s_i ~ p(s_i | s_{i-1}), z_i ~ Normal(loc[s_i], scale[s_i]). The states are summed out
exactly, so every guide of HT-HVAE serves this model too.
"""

import pyro
import torch
from pyro.distributions import Normal
from torch import nn

import ppl_models as ppl


class HiddenStates(ppl.HTHVAE):
    def __init__(self, states=6, **options):
        super().__init__(**options)
        self.options["states"] = states
        self.transition = None  # the states take its place
        self.first = nn.Parameter(torch.zeros(states))
        self.moves = nn.Parameter(torch.zeros(states, states))
        self.loc = nn.Parameter(0.3 * torch.randn(states, self.local_dim))
        self.log_scale = nn.Parameter(torch.zeros(states, self.local_dim))

    def forward(self, batch):
        emission = Normal(self.loc, self.log_scale.exp()).to_event(1)
        chain = ppl.HiddenMarkovChain(self.first, self.moves, emission, batch.sentence_mask)
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", self.global_prior(batch))
            z = pyro.sample("z", chain)
            pyro.deterministic("states", chain.state_probs(z), event_dim=2)  # p(s_i | z)
            pyro.sample("tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens)
