"""Latent Dirichlet allocation with a posterior over its topics, as a plain Pyro program."""

import pyro
import torch
from pyro.distributions import Dirichlet, LogNormal, Multinomial
from torch import nn


class BayesianTopics(nn.Module):
    def __init__(self, words, topics):
        super().__init__()
        self.words, self.topics = words, topics
        self.encoder = nn.Sequential(nn.Linear(words, 100), nn.Tanh(), nn.Linear(100, topics))

    def model(self, counts):
        with pyro.plate("topic", self.topics):  # outside the documents' plate, so all share these
            prior = LogNormal(torch.zeros(self.words), 2.0)
            weights = pyro.sample("weights", prior.to_event(1))
            topics = pyro.deterministic("topics", weights / weights.sum(-1, keepdim=True), 1)
        with pyro.plate("data", len(counts)):
            shares = pyro.sample("shares", Dirichlet(torch.full([self.topics], 0.3)))
            words = Multinomial(int(counts.sum(-1).max()), shares @ topics)
            pyro.sample("counts", words, obs=counts)

    def guide(self, counts):
        pyro.module("encoder", self.encoder)
        loc = pyro.param("loc", lambda: 0.5 * torch.randn(self.topics, self.words))
        log_scale = pyro.param("log_scale", torch.full([self.topics, self.words], -1.5))
        with pyro.plate("topic", self.topics):
            pyro.sample("weights", LogNormal(loc, log_scale.exp()).to_event(1))
        with pyro.plate("data", len(counts)):
            # Each word adds to the prior's count of the topic that the encoder gives it to.
            guess = self.encoder(nn.functional.normalize(counts.sqrt(), dim=-1))
            chances = guess.softmax(-1)[..., None] * loc.softmax(-1)
            assigned = (chances / chances.sum(-2, keepdim=True)) @ counts[..., None]
            pyro.sample("shares", Dirichlet(0.3 + assigned.squeeze(-1)))
