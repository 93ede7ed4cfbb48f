"""Optimus (Li et al., 2020): one latent for a whole text, over a pretrained decoder."""

from typing import Any

import pyro
from torch import Tensor

from ppl_models.data.batch import Batch
from ppl_models.models.code_model import CodeVAE
from ppl_models.models.options import DEFAULT_BERT, DEFAULT_DECODER, OptimusOptions
from ppl_models.models.parameters import register
from ppl_models.models.priors import StandardPrior
from ppl_models.models.text_model import pretrained_lm
from ppl_models.nets.memory_decoder import MemoryDecoder
from ppl_models.nets.pretrained import Source


class Optimus(CodeVAE):
    """Sites: `z` [global_dim] and the observed `tokens`.

    options: `global_dim`, `dropout`, `freeze_embeddings` and `lora_rank`.
    """

    kind = "optimus"
    default_encoder = DEFAULT_BERT

    def __init__(self, decoder: Source = DEFAULT_DECODER, **options: Any) -> None:
        sizes = OptimusOptions.parse({"decoder": decoder, **options})
        super().__init__(MemoryDecoder(pretrained_lm(sizes), sizes.global_dim), sizes)
        self.code_dim, self.latent_dims = sizes.global_dim, {"z": sizes.global_dim}
        self.prior = StandardPrior(sizes.global_dim)

    def forward(self, batch: Batch) -> None:
        """p(z) prod_j p(x_j | x_<j, z)"""
        register(self)
        with pyro.plate("documents", len(batch)):
            z = pyro.sample("z", self.prior(batch))
            pyro.sample("tokens", self.likelihood(batch, self.plans(z, 1)), obs=batch.tokens)

    def draw_codes(self, n: int) -> Tensor:
        return self.prior(None).sample([n])
