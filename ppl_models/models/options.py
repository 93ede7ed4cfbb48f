"""The settings that build a model and its guide."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from ppl_models.data.options import Splitter
from ppl_models.settings import Settings

DEFAULT_BERT = "google-bert/bert-base-uncased"
DEFAULT_DECODER = "distilbert/distilgpt2"
# What the preset `paper` has in place of the defaults below.
PAPER_MODEL = {"global_dim": 32, "plan_dim": 256}
PAPER_ENCODER = {"encoder": "scratch", "encoder_width": 128}
_ONE_PRESET = "a baseline has this one alone"

Name = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name),
    AfterValidator(lambda name: name.rstrip("/") or name),
]


class Splitting(Settings):
    splitter: Splitter | None = Field(
        None,
        description="of sentences: sentencex, punkt, or lines for one a line; if not set, "
        "sentencex, or that of a prepared corpus",
    )


class DecoderOptions(Splitting):
    decoder: Name = Field(DEFAULT_DECODER, description="a causal model's hub name or folder")
    preset: Literal["topics", "paper"] = Field(
        "topics", description="or paper: the paper's networks, trained in one stage"
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="in the decoder, while it trains")
    freeze_embeddings: bool = Field(
        False, description="do not train the decoder's token embeddings and output layer"
    )
    lora_rank: int | None = Field(
        None, ge=1, description="freeze the decoder, and train LoRA adapters of this rank in it"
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


class OptimusOptions(DecoderOptions):
    preset: Literal["paper"] = Field("paper", description=_ONE_PRESET)
    global_dim: int = Field(32, ge=1, description="dimensions of z")


class LSTMOptions(Splitting):
    decoder: Name = Field(DEFAULT_DECODER, description="for its tokenizer alone")
    preset: Literal["paper"] = Field("paper", description=_ONE_PRESET)
    dropout: float = Field(0.0, ge=0, lt=1, description="in the decoder, while it trains")


class HVAEOptions(LSTMOptions):
    global_dim: int = Field(32, ge=1, description="dimensions of z_2")
    local_dim: int = Field(32, ge=1, description="dimensions of z_1")
    plan_dim: int = Field(128, ge=1, description="width of a sentence's plan")
    lstm_width: int = Field(256, ge=1, description="of the LSTMs and embeddings")


class ARAEOptions(LSTMOptions):
    lstm_width: int = Field(300, ge=1, description="of the LSTMs and embeddings")


class EncoderOptions(Settings):
    encoder: Name = Field(
        "bag",
        description="the guide's: bag, scratch (the paper's), flat, cnn, a hub name or a folder. "
        "Optimus starts with BERT, and hvae with cnn",
    )
    encoder_width: int = Field(256, ge=4, multiple_of=4, description="of the guide's features")
    encoder_layers: int = Field(2, ge=1, description="at each of its levels")


class GMVAEOptions(Settings):
    preset: Literal["pca", "paper"] = Field(
        "pca", description="or paper: deep networks on raw vectors, with no start from PCA"
    )
    z_dim: int | None = Field(
        None, ge=1, description="of the GMVAE's z; if not set, half of x's, up to 150"
    )
    w_dim: int = Field(16, ge=1, description="of its w")
    components: int = Field(20, ge=1, description="of its mixture")
    hidden: int = Field(256, ge=1, description="the width of its networks")
    depth: int = Field(3, ge=1, description="their linear layers")
    gmvae_dropout: float = Field(0.0, ge=0, lt=1, description="in them, while they train")
    noise_variance: float | None = Field(
        None, gt=0, description="of p(x | z), as a variance; if not set, it is learned"
    )

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return cls.paper | given if given.get("preset") == "paper" else given

    paper: ClassVar[dict[str, Any]] = {
        **{"z_dim": 150, "w_dim": 50, "hidden": 1500, "depth": 6},
        **{"gmvae_dropout": 0.3, "noise_variance": 1e-4},
    }

    def for_dim(self, dim: int) -> Self:
        return self.model_copy(update={"z_dim": self.z_dim or min(-(-dim // 2), 150)})


class Conditioning(Settings):
    conditioning: Literal["a", "b"] = Field(
        "b", description="b conditions z on the condition, and a conditions w"
    )


class GMVAEShape(Conditioning):
    dim: int = Field(ge=1)
    condition_dim: int = Field(ge=0)


Output = Literal["sample", "noisy", "mean"]


class LayerOptions(Settings):
    output: Output = Field(
        "sample",
        description="the decoder's mean at a draw of z; noisy adds its noise; mean draws nothing",
    )


class ImputerOptions(GMVAEOptions, LayerOptions):
    """Those of the layer. A subclass adds those of its network."""

    layer: Any


class NoRBERTOptions(ImputerOptions):
    encoder: Name = Field(DEFAULT_BERT, description="a BERT's hub name or folder")
    layer: Annotated[int, Field(ge=1)] | Literal["top", "none"] = Field(
        1, description="the one that holds the GMVAE: a number from 1, top, or none"
    )
    dropout: float = Field(0.1, ge=0, lt=1, description="in the network, while it trains")

    @field_validator("layer", mode="wrap")
    @classmethod
    def _one_message(cls, given: Any, check: Any) -> Any:
        try:
            return check(given)
        except ValueError:
            raise ValueError("it is a number from 1, top or none") from None


class Seq2SeqOptions(ImputerOptions):
    layer: Literal["code", "states", "contexts", "none"] = Field(
        "code", description="code, or with attention states or contexts (then the default), or none"
    )
    attention: bool = Field(False, description="use Luong's global attention")
    lstm_width: int = Field(256, ge=2, multiple_of=2, description="of the LSTMs and embeddings")
    lstm_layers: int = Field(2, ge=1, description="in the encoder, and in the decoder")
    dropout: float = Field(0.1, ge=0, lt=1, description="in the network, while it trains")

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        attends = given.get("attention", given.get("layer") in ("states", "contexts"))
        given = {"attention": attends, "layer": "contexts" if attends else "code", **given}
        # Appendix C.3, and C.2.
        own = (
            {"noise_variance": 1e-2}
            if attends
            else {"z_dim": 100, "w_dim": 20, "components": 10, "depth": 5}
        )
        paper = {**cls.paper, **own, "lstm_width": 1024}
        return paper | given if given.get("preset") == "paper" else given

    @model_validator(mode="after")
    def _layer_exists(self) -> Self:
        if self.layer != "none" and self.attention == (self.layer == "code"):
            needs = "without" if self.attention else "with"
            raise ValueError(f"The layer {self.layer} is for a network {needs} attention.")
        return self
