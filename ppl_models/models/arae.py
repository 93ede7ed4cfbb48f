"""ARAE (Zhao et al., 2018): an autoencoder, and a GAN that learns to draw its codes."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ppl_models.data.batch import Batch
from ppl_models.models.code_model import CodeModel
from ppl_models.models.options import DEFAULT_DECODER, ARAEOptions
from ppl_models.nets.lstm_decoder import LSTMDecoder
from ppl_models.nets.pretrained import Described, Source
from ppl_models.nets.whole_text import LastState

_NOISE_DIM = 100


class ARAE(CodeModel):
    """It is no Pyro program: it has no likelihood, and its guide is None.

    Of `decoder` it takes the tokenizer and the context's length. Its weights are all new.
    options: `lstm_width`, which is the code's too, and `dropout`.
    """

    kind = "arae"

    def __init__(self, decoder: Source = DEFAULT_DECODER, **options: Any) -> None:
        sizes = ARAEOptions.parse({"decoder": decoder, **options})
        width = self.code_dim = sizes.lstm_width
        words = LSTMDecoder(Described(sizes.decoder), width, width, sizes.dropout, False)
        super().__init__(words, sizes)
        self.encoder = LastState(words.vocabulary, width)
        self.generator = _mlp(_NOISE_DIM, width, width, width)
        self.critic = _mlp(width, width, width, 1)

    def forward(self, batch: Batch, noise: float = 0.0) -> Tensor:
        """[documents]: log p(x | the code of x, plus noise of this standard deviation)"""
        code = self.encode(batch)
        plans = self.plans(code + noise * torch.randn_like(code), 1)
        return self.likelihood(batch, plans).log_prob(batch.tokens)

    def encode(self, batch: Batch) -> Tensor:
        return normalize(self.encoder(batch), dim=-1)

    def draw_codes(self, n: int) -> Tensor:
        return normalize(self.generator(torch.randn(n, _NOISE_DIM, device=self.device)), dim=-1)

    def plans(self, code: Tensor, sentences: int) -> Tensor:
        """Back on the sphere, from noise or an interpolation, at the embeddings' scale."""
        return normalize(code, dim=-1).unsqueeze(-2) * self.code_dim**0.5


def _mlp(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])
