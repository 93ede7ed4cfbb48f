"""The settings that models of text share."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ppl_models.data.config import Splitter
from ppl_models.settings import Settings, with_default
from ppl_models.train.config import (
    GradientCheckpointing,
    KLTarget,
    NewWeights,
    SVIConfig,
    batch_size_by_tokens,
)

DEFAULT_BERT = "google-bert/bert-base-uncased"
DEFAULT_DECODER = "HuggingFaceTB/SmolLM2-135M"
MODERN_LEARNING_RATE = 5e-5

Name = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name),
    AfterValidator(lambda name: name.rstrip("/") or name),
]


class TokenizerConfig(Settings):
    decoder: Name = Field(DEFAULT_DECODER, description="a causal model's hub name or folder")
    splitter: Splitter | None = Field(
        None,
        description="where sentences end: sentencex, punkt, or lines; if not set, "
        "sentencex, or that of a prepared corpus",
    )


class DecoderConfig(TokenizerConfig):
    preset: Literal["topics", "paper"] = Field(
        "topics", description="topics adds a topic head, and paper has only the paper's networks"
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="the decoder's dropout rate in training")
    freeze_embeddings: bool = Field(
        False, description="do not train the decoder's token embeddings and output layer"
    )
    lora_rank: int | None = Field(
        None, ge=1, description="freeze the decoder, and train LoRA adapters of this rank in it"
    )


class PlanConfig(DecoderConfig):
    plan_dim: int = Field(128, ge=1, description="width of a sentence's plan")
    plan_enters: Literal["logits", "everywhere"] = Field(
        "logits",
        description="logits, or everywhere for the decoder's inputs and last states too, as under "
        "the preset paper",
    )

    @model_validator(mode="before")
    @classmethod
    def _plan_from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"plan_enters": "everywhere"} | given if given.get("preset") == "paper" else given

    @model_validator(mode="after")
    def _reaches_the_words(self) -> Self:
        if self.preset == "paper" and self.plan_enters == "logits":
            raise ValueError("The preset paper has no topic head, so its plan enters everywhere.")
        return self


class EncoderConfig(Settings):
    encoder: Name = Field(
        "bag",
        description="the guide's encoder: evidence, bag, scratch, flat, cnn, a hub name or a "
        "folder (default: evidence for iterative, amortized and top-down, and otherwise bag)",
    )
    encoder_width: int = Field(
        256, ge=4, multiple_of=4, description="the width of the guide's features"
    )
    encoder_layers: int = Field(
        2, ge=1, description="the layers at each level of the guide's encoder"
    )


class FreeBits(Settings):
    free_bits_global: float = Field(
        0.0,
        ge=0,
        description="do not push the global latent's KL below this many nats per document",
    )
    free_bits_local: float = Field(
        0.0,
        ge=0,
        description="do not push the local latents' total KL below this many nats per document",
    )

    def free_bits(self, kl_name: str) -> float:
        floors = {"kl_global": self.free_bits_global, "kl_local": self.free_bits_local}
        return floors.get(kl_name, 0.0)


class FirstStage(Settings):
    topic_steps: int | None = Field(
        None,
        ge=0,
        description="the most steps of the first stage; if not set, it follows from the corpus",
    )


class TextSVIConfig(KLTarget, SVIConfig):
    batch_size: int | None = batch_size_by_tokens()  # type: ignore[assignment]
    kl_warmup: float = with_default(SVIConfig, "kl_warmup", 0.5)
    encoder_learning_rate: float = Field(
        2e-5,
        ge=0,
        description="the peak learning rate of a guide's pretrained encoder; 0 freezes it",
    )


class FineTuningConfig(NewWeights, TextSVIConfig):
    """For a model over a pretrained decoder."""

    learning_rate: float = Field(
        2e-4,
        gt=0,
        description="the pretrained decoder's peak learning rate "
        f"(default: {MODERN_LEARNING_RATE}, or 0.0002 for GPT-2 and under LoRA)",
    )
    new_learning_rate: float = with_default(NewWeights, "new_learning_rate", 1e-3)


class TwoStageConfig(FirstStage, GradientCheckpointing, FreeBits, FineTuningConfig):
    """Those of both stages of a `TextVAE`."""
