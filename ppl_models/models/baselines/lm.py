"""The plain decoder, as a Pyro program with no latents: the baseline."""

from typing import Literal

import pyro

from ppl_models.data.config import Splitter
from ppl_models.models.baselines.config import LMTrainConfig
from ppl_models.run.config import ModelSettings
from ppl_models.text.batch import Batch
from ppl_models.text.config import DecoderConfig
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.model import TitledModel, pretrained_lm, usual_decoder
from ppl_models.text.pretrained import Source

_USUAL = DecoderConfig.model_construct()


class LM(TitledModel):
    """p(x) = prod_j p(x_j | x_<j). It has no latents, so its guide is None.

    Args:
        decoder, conditional, splitter, dropout, freeze_embeddings, lora_rank: As for `TextVAE`.
        preset: It changes nothing here, so that one command line serves both models.

    Examples:
        >>> ppl.Run(ppl.LM("distilbert/distilgpt2")).evaluate(corpus[:2]).kl
        {}
    """

    kind = "lm"
    has_latents = False
    settings = ModelSettings(DecoderConfig, LMTrainConfig, default_guide="")

    def __init__(
        self,
        decoder: Source | None = None,
        *,
        conditional: bool = False,
        preset: Literal["topics", "paper"] = _USUAL.preset,
        splitter: Splitter | None = None,
        dropout: float = _USUAL.dropout,
        freeze_embeddings: bool = False,
        lora_rank: int | None = None,
    ) -> None:
        config = DecoderConfig.of(
            decoder=usual_decoder(decoder),
            preset=preset,
            splitter=splitter,
            dropout=dropout,
            freeze_embeddings=freeze_embeddings,
            lora_rank=lora_rank,
        )
        super().__init__(Decoder(pretrained_lm(config), plan_dim=None), config, conditional)

    def forward(self, batch: Batch) -> None:
        with pyro.plate("documents", len(batch)):
            pyro.sample("tokens", self.likelihood(batch), obs=batch.tokens)
