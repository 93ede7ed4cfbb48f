"""hVAE (Shen et al., 2019): two stacked latents for a whole text, and two levels of LSTM."""

from typing import Any

import pyro
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from ppl_models.data.batch import Batch
from ppl_models.models.code_model import CodeVAE
from ppl_models.models.options import DEFAULT_DECODER, HVAEOptions
from ppl_models.models.parameters import register
from ppl_models.models.priors import StandardPrior
from ppl_models.nets.gaussian import GaussianHead
from ppl_models.nets.lstm_decoder import LSTMDecoder
from ppl_models.nets.pretrained import Described, Source
from ppl_models.nets.recurrent import LSTM

_PLAN_SCALE = 3  # near the embeddings', or the word LSTM is slow to notice a plan


class HVAE(CodeVAE):
    """Sites: `z_2` [global_dim], `z_1` [local_dim] and the observed `tokens`.

    Of `decoder` it takes the tokenizer and the context's length. Its weights are all new.
    options: `global_dim`, `local_dim`, `plan_dim`, `lstm_width` and `dropout`.
    """

    kind = "hvae"
    default_encoder = "cnn"

    def __init__(self, decoder: Source = DEFAULT_DECODER, **options: Any) -> None:
        sizes = HVAEOptions.parse({"decoder": decoder, **options})
        words = LSTMDecoder(
            Described(sizes.decoder), sizes.plan_dim, sizes.lstm_width, sizes.dropout, True
        )
        super().__init__(words, sizes)
        self.code_dim = sizes.local_dim
        self.latent_dims = {"z_2": sizes.global_dim, "z_1": sizes.local_dim}
        self.prior = StandardPrior(sizes.global_dim)
        self.head = GaussianHead(sizes.global_dim, sizes.local_dim)
        self.planner = LSTM(sizes.local_dim, sizes.plan_dim, batch_first=True)

    def forward(self, batch: Batch) -> None:
        """p(z_2) p(z_1 | z_2) prod_i p(x_i | plan_i(z_1))"""
        register(self)
        with pyro.plate("documents", len(batch)):
            z_2 = pyro.sample("z_2", self.prior(batch))
            z_1 = pyro.sample("z_1", self.p_z_1(z_2))
            plans = self.plans(z_1, batch.sentence_mask.shape[1])
            pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)

    def p_z_1(self, z_2: Tensor) -> Distribution:
        return Normal(*self.head(z_2)).to_event(1)

    def plans(self, code: Tensor, sentences: int) -> Tensor:
        """The sentence LSTM reads z_1 once for each sentence."""
        inputs = code.reshape(-1, 1, self.code_dim).expand(-1, sentences, -1)
        return _PLAN_SCALE * self.planner(inputs)[0].unflatten(0, code.shape[:-1])

    def draw_codes(self, n: int) -> Tensor:
        return self.p_z_1(self.prior(None).sample([n])).sample()
