"""The plain decoder, as a Pyro program with no latents: the baseline."""

from typing import Any

import pyro

from ppl_models.data.batch import Batch
from ppl_models.models.options import DEFAULT_DECODER, DecoderOptions
from ppl_models.models.parameters import register
from ppl_models.models.text_model import TextModel, Title, pretrained_lm
from ppl_models.nets.decoder import Decoder
from ppl_models.nets.options import Sampling
from ppl_models.nets.pretrained import Source
from ppl_models.nets.writing import Script


class LM(TextModel):
    """Its guide is None. The options are `dropout`, `freeze_embeddings` and `lora_rank`."""

    kind = "lm"

    def __init__(
        self, decoder: Source = DEFAULT_DECODER, *, conditional: bool = False, **options: Any
    ) -> None:
        parsed = DecoderOptions.parse({"decoder": decoder, **options})
        super().__init__(Decoder(pretrained_lm(parsed), plan_dim=None), parsed, conditional)

    def forward(self, batch: Batch) -> None:
        """prod_j p(x_j | x_<j)"""
        register(self)
        with pyro.plate("documents", len(batch)):
            pyro.sample("tokens", self.likelihood(batch), obs=batch.tokens)

    def generate(self, n: int, title: Title, sampling: Sampling, script: Script) -> list[str]:
        return self._write(self.blank_batch(n, title), None, sampling, script)
