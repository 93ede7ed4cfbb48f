"""The baselines' settings."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from ppl_models.settings import Settings, with_default
from ppl_models.text.config import (
    DEFAULT_DECODER,
    DecoderConfig,
    EncoderConfig,
    FineTuningConfig,
    FirstStage,
    FreeBits,
    Name,
    TextSVIConfig,
    TokenizerConfig,
)
from ppl_models.train.config import (
    GradientCheckpointing,
    Optimizer,
    SVIConfig,
    TrainConfig,
    batch_size_by_tokens,
)

_ONE_PRESET = "a baseline has only the preset paper"


class LMTrainConfig(GradientCheckpointing, FineTuningConfig):
    """The same command line serves it and HT-HVAE, unless that names something of the latents."""


class OptimusConfig(DecoderConfig):
    preset: Literal["paper"] = Field("paper", description=_ONE_PRESET)
    global_dim: int = Field(32, ge=1, description="dimensions of z")


class OptimusEncoderConfig(EncoderConfig):
    encoder: Name = with_default(EncoderConfig, "encoder", "sentence-transformers/all-MiniLM-L6-v2")


class AutoencoderPhase(Settings):
    kl_delay: float = Field(
        0.5,
        ge=0,
        lt=1,
        description="the share of a stage, or of a cycle, in which the KL has no weight",
    )
    kl_warmup: float = with_default(SVIConfig, "kl_warmup", 0.25)

    @model_validator(mode="after")
    def _beta_gets_there(self) -> Self:
        if "kl_delay" in self.changed("kl_delay") and self.kl_delay + self.kl_warmup > 1:
            raise ValueError("kl_delay and kl_warmup add up to more than 1.")
        return self

    def delay(self) -> float:
        """A longer warm-up shortens it."""
        return min(self.kl_delay, 1 - self.kl_warmup) if self.kl_warmup else 0.0


class OptimusTrainConfig(FirstStage, AutoencoderPhase, FineTuningConfig):
    """It has no gradient checkpointing, since such layers drop the cache that holds z."""

    kl_cycles: int = with_default(SVIConfig, "kl_cycles", 4)
    free_bits_global: float = with_default(FreeBits, "free_bits_global", 0.0)
    free_bits_each: float = Field(
        1.0, ge=0, description="push a dimension's KL down only while it holds more nats than this"
    )

    @property
    def guards_against_collapse(self) -> bool:
        """A frozen decoder cannot give up on z, and a target for the KL prevents that too."""
        return not self.freeze_model and self.rate is None

    def free_bits(self, kl_name: str) -> float:
        return self.free_bits_global if kl_name == "kl_global" else 0.0

    def cycles(self) -> int:
        return self.kl_cycles if self.guards_against_collapse else 1


class LSTMConfig(TokenizerConfig):
    decoder: Name = Field(DEFAULT_DECODER, description="the causal model whose tokenizer to use")
    preset: Literal["paper"] = Field("paper", description=_ONE_PRESET)
    dropout: float = Field(0.0, ge=0, lt=1, description="the decoder's dropout rate in training")
    lstm_width: int = Field(256, ge=1, description="the width of the LSTMs and embeddings")
    common_tokens: int = Field(
        12_000, ge=0, description="the most tokens that get vectors of their own; 0 for all"
    )
    shortcut: bool = Field(
        True, description="true or false: also add the plan to the word LSTM's output"
    )

    @field_validator("common_tokens")
    @classmethod
    def _has_room(cls, given: int) -> int:
        if 0 < given < 8:
            raise ValueError("it is 0, or 8 or more")
        return given


class HVAEConfig(LSTMConfig):
    global_dim: int = Field(32, ge=1, description="dimensions of z_2")
    local_dim: int = Field(32, ge=1, description="dimensions of z_1")
    plan_dim: int = Field(128, ge=1, description="width of a sentence's plan")


class HVAEEncoderConfig(EncoderConfig):
    encoder: Name = with_default(EncoderConfig, "encoder", "cnn")


class HVAETrainConfig(AutoencoderPhase, GradientCheckpointing, FreeBits, TextSVIConfig):
    learning_rate: float = with_default(Optimizer, "learning_rate", 3e-3)
    kl_delay: float = with_default(AutoencoderPhase, "kl_delay", 0.25)
    free_bits_per_token: float = Field(
        2.0,
        ge=0,
        description="do not push a text's KL below this many nats per token, up to 32 in all",
    )


class ARAEConfig(LSTMConfig):
    lstm_width: int = with_default(LSTMConfig, "lstm_width", 300)


class ARAETrainConfig(TrainConfig):
    batch_size: int | None = batch_size_by_tokens()  # type: ignore[assignment]
    learning_rate: float = with_default(Optimizer, "learning_rate", 3e-3)
