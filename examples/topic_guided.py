"""A text VAE in which a document's shares of 32 topics steer the decoder."""

import pyro
import torch
from pyro.distributions import Dirichlet

import ppl_models as ppl


class TopicGuided(ppl.TextVAE):
    def __init__(self, decoder=None, topics=32):
        super().__init__(decoder, plan_dim=topics)
        self.options["topics"] = topics
        self.register_buffer("concentration", torch.ones(topics))

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            theta = pyro.sample("theta", Dirichlet(self.concentration))
            # A plan broadcasts to [..., documents, sentences, plan_dim].
            pyro.sample("tokens", self.likelihood(batch, theta.unsqueeze(-2)), obs=batch.tokens)
