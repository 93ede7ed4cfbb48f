"""The settings that build a text model and its guide."""

import os
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from ppl_models.settings import Settings

DEFAULT_DECODER = "distilbert/distilgpt2"

Name = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name),
    AfterValidator(lambda name: name.rstrip("/") or name),
]


class DecoderOptions(Settings):
    decoder: Name = Field(DEFAULT_DECODER, description="a causal model's hub name or folder")
    dropout: float = Field(0.0, ge=0, lt=1, description="in the decoder, while it trains")
    freeze_embeddings: bool = Field(
        False, description="do not train the decoder's token embeddings and output layer"
    )


class LatentOptions(DecoderOptions):
    global_dim: int = Field(32, ge=1, description="dimensions of z_t")
    local_dim: int = Field(32, ge=1, description="dimensions of each z_i")
    plan_dim: int = Field(256, ge=1, description="width of the planner's GRU")


class EncoderOptions(Settings):
    encoder: Name = Field(
        "scratch", description="the guide's word level: scratch, a hub name or a folder"
    )
    encoder_width: int = Field(128, ge=4, multiple_of=4, description="of the guide's Transformers")
    encoder_layers: int = Field(2, ge=1, description="in each of the guide's Transformers")
