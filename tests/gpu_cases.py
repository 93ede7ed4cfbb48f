"""What CUDA's kernels treat specially, for the real GPU's tests and the pretended one's."""

import pyro
import torch
from pyro.distributions import Normal
from torch import nn

import ppl_models as ppl
from helpers import byte_tokenizer, save_network
from ppl_models.guides import Laplace

RNNS = [nn.GRU, nn.LSTM, nn.RNN]
_ANNEALED = {"estimator": "ais", "particles": 2, "temperatures": 2}


def grouped_decoder(folder, **settings):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return save_network(folder, "llama", byte_tokenizer(), **sizes, **settings)


def _through(rnn, x):
    return rnn(x.reshape(1, -1, 2))[0].reshape(x.shape)


class _Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn(2, 2, num_layers=2, dropout=0.1)

    def collate(self, documents):
        return torch.stack(documents)

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            h = pyro.sample("h", Normal(batch.new_zeros(2), 1.0).to_event(1))
            pyro.sample("x", Normal(_through(self.rnn, h), 1.0).to_event(1), obs=batch)


class _Guide(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn(2, 2)

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("h", Normal(_through(self.rnn, batch), 1.0).to_event(1))


def recurrent_pair(rnn, device):
    """A user's model and guide, each with one of torch's RNNs, and a batch."""
    torch.manual_seed(0)
    return _Model(rnn).to(device), _Guide(rnn).to(device), torch.randn(2, 2).to(device)


def annealing(model, guide, batch):
    ppl.estimate(model, guide, batch, **_ANNEALED)


def annealing_a_function(model, guide, batch):
    ppl.estimate(model.eval().forward, guide.eval().forward, batch, **_ANNEALED)


def refinement(model, guide, batch):
    ppl.estimate(model, guide, batch, estimator="is", particles=2, refine=1)


def laplace(model, guide, batch):
    Laplace(model)(batch[:1])


def fitting_the_guide(model, guide, batch):
    settings = {"steps": 1, "valid_size": 0, "precision": "float32", "progress": False}
    ppl.fit(model, guide, list(batch.cpu()), freeze_model=True, **settings)


RNN_USES = [annealing, annealing_a_function, refinement, laplace, ppl.check_guide]
RNN_USES += [fitting_the_guide]
