"""The baselines' settings."""

from typing import Literal

from pydantic import Field

from ppl_models.settings import with_default
from ppl_models.text.config import (
    DEFAULT_BERT,
    DEFAULT_DECODER,
    DecoderConfig,
    EncoderConfig,
    FineTuningConfig,
    Name,
    TextSVIConfig,
    TokenizerConfig,
)
from ppl_models.train.config import (
    FreeBits,
    GradientCheckpointing,
    Optimizer,
    SVIConfig,
    TrainConfig,
)

_ONE_PRESET = "a baseline has this one alone"


class LMTrainConfig(GradientCheckpointing, FineTuningConfig):
    """The same command line serves it and HT-HVAE, unless that names something of the latents."""


class OptimusConfig(DecoderConfig):
    preset: Literal["paper"] = Field("paper", description=_ONE_PRESET)
    global_dim: int = Field(32, ge=1, description="dimensions of z")


class OptimusEncoderConfig(EncoderConfig):
    encoder: Name = with_default(EncoderConfig, "encoder", DEFAULT_BERT)


class OptimusTrainConfig(FineTuningConfig):
    """It has no gradient checkpointing, since such layers drop the cache that holds z."""

    kl_cycles: int = with_default(SVIConfig, "kl_cycles", 4)
    free_bits_global: float = with_default(FreeBits, "free_bits_global", 0.0)
    free_bits_each: float = Field(
        0.5, ge=0, description="nats below which the KL of each dimension is not pushed"
    )

    @property
    def guards_against_collapse(self) -> bool:
        """A frozen decoder cannot give up on z, and a target for the KL prevents that too."""
        return not self.freeze_model and self.rate is None

    def cycles(self) -> int:
        return self.kl_cycles if self.guards_against_collapse else 1


class _LSTMConfig(TokenizerConfig):
    decoder: Name = Field(DEFAULT_DECODER, description="for its tokenizer alone")
    preset: Literal["paper"] = Field("paper", description=_ONE_PRESET)
    dropout: float = Field(0.0, ge=0, lt=1, description="in the decoder, while it trains")


class HVAEConfig(_LSTMConfig):
    global_dim: int = Field(32, ge=1, description="dimensions of z_2")
    local_dim: int = Field(32, ge=1, description="dimensions of z_1")
    plan_dim: int = Field(128, ge=1, description="width of a sentence's plan")
    lstm_width: int = Field(256, ge=1, description="of the LSTMs and embeddings")


class HVAEEncoderConfig(EncoderConfig):
    encoder: Name = with_default(EncoderConfig, "encoder", "cnn")


class HVAETrainConfig(GradientCheckpointing, FreeBits, TextSVIConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 16)
    learning_rate: float = with_default(Optimizer, "learning_rate", 3e-3)


class ARAEConfig(_LSTMConfig):
    lstm_width: int = Field(300, ge=1, description="of the LSTMs and embeddings")


class ARAETrainConfig(TrainConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 16)
    learning_rate: float = with_default(Optimizer, "learning_rate", 3e-3)
