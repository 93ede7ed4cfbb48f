"""A text VAE with a discrete state for each sentence, which depends on the state before it."""

import pyro
import torch
from pyro.distributions import OneHotCategorical

import ppl_models as ppl


class SentenceStates(ppl.TextVAE):
    def __init__(self, decoder=None, states=32):
        super().__init__(decoder, plan_dim=states)
        self.options["states"] = states
        self.moves = torch.nn.Linear(states, states)  # its bias is the first state's logits

    def step(self, previous, _):
        return OneHotCategorical(logits=self.moves(previous))

    def forward(self, batch):
        none = torch.zeros_like(self.moves.bias)
        chain = ppl.MarkovChain(self.step, none, none[None], batch.sentence_mask)
        with pyro.plate("documents", len(batch)):
            states = pyro.sample("states", chain)  # one-hot: [documents, sentences, states]
            pyro.sample("tokens", self.likelihood(batch, states), obs=batch.tokens)
