"""A guide as in the deep Markov model (Krishnan et al., 2017): a GRU reads the text backwards."""

import pyro
import torch
from pyro.distributions import Normal

import ppl_models as ppl
from ppl_models.guides import EncoderGuide


class Backward(EncoderGuide):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.gru = torch.nn.GRUCell(self.encoder.width, self.encoder.width)
        self.global_head = self.head(model.global_dim)
        self.step_head = self.head(model.local_dim, extra=model.local_dim + model.global_dim)

    def forward(self, batch):
        sentences, document = self.encoder(batch)
        ahead = [torch.zeros_like(document)]  # what sentence i and those after it say
        for i in reversed(range(sentences.shape[1])):
            ahead.append(self.gru(sentences[:, i], ahead[-1]) * batch.sentence_mask[:, i, None])
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", Normal(*self.global_head(document)).to_event(1))
            context = ppl.MarkovChain.join(z_t.unsqueeze(-2), torch.stack(ahead[:0:-1], 1))
            chain = ppl.MarkovChain(self.step, self.model.z_0, context, batch.sentence_mask)
            pyro.sample("z", chain)

    def step(self, z_previous, context):
        return Normal(*self.step_head(torch.cat([z_previous, context], -1))).to_event(1)
