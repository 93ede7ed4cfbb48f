"""The settings that build a text model and its guide."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ppl_models.settings import Settings

DEFAULT_DECODER = "distilbert/distilgpt2"
# What the preset `paper` has in place of the defaults below.
PAPER_MODEL = {"global_dim": 32, "plan_dim": 256}
PAPER_ENCODER = {"encoder": "scratch", "encoder_width": 128}

Name = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name),
    AfterValidator(lambda name: name.rstrip("/") or name),
]


class DecoderOptions(Settings):
    decoder: Name = Field(DEFAULT_DECODER, description="a causal model's hub name or folder")
    preset: Literal["topics", "paper"] = Field(
        "topics", description="or paper: the paper's networks, trained in one stage"
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="in the decoder, while it trains")
    freeze_embeddings: bool = Field(
        False, description="do not train the decoder's token embeddings and output layer"
    )


class LatentOptions(DecoderOptions):
    global_dim: int = Field(64, ge=1, description="dimensions of z_t")
    local_dim: int = Field(32, ge=1, description="dimensions of each z_i")
    plan_dim: int = Field(128, ge=1, description="width of a sentence's plan")
    clusters: int | None = Field(
        None, ge=2, description="make p(z_t) a mixture of this many Gaussians"
    )

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return PAPER_MODEL | given if given.get("preset") == "paper" else given


class EncoderOptions(Settings):
    encoder: Name = Field(
        "bag", description="the guide's: bag, scratch (the paper's), a hub name or a folder"
    )
    encoder_width: int = Field(256, ge=4, multiple_of=4, description="of the guide's features")
    encoder_layers: int = Field(2, ge=1, description="in each of the guide's Transformers")
