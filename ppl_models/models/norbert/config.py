"""The settings of NoRBERT and seq2seq."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ppl_models.data.config import Policy
from ppl_models.models.gmvae.config import GMVAEConfig, GMVAEObjective, LayerConfig
from ppl_models.settings import with_default
from ppl_models.text.config import DEFAULT_BERT, Name
from ppl_models.train.config import (
    GradientCheckpointing,
    MicroBatching,
    Monitoring,
    Optimizer,
    TrainConfig,
)


class ImputerConfig(GMVAEConfig, LayerConfig):
    """Those of the layer. A subclass adds those of its network."""

    layer: Any


class NoRBERTConfig(ImputerConfig):
    encoder: Name = Field(DEFAULT_BERT, description="a BERT's hub name or folder")
    layer: Annotated[int, Field(ge=1)] | Literal["top", "none"] = Field(
        1, description="the layer that holds the GMVAE: a number from 1, top, or none"
    )
    replaces: Literal["feed-forward", "residual"] = Field(
        "feed-forward",
        description="feed-forward replaces only that block's input, and residual also its residual",
    )
    dropout: float = Field(0.1, ge=0, lt=1, description="the network's dropout rate in training")

    @field_validator("layer", mode="wrap")
    @classmethod
    def _one_message(cls, given: Any, check: Any) -> Any:
        try:
            return check(given)
        except ValueError:
            raise ValueError("it is a number from 1, top or none") from None


class Seq2SeqConfig(ImputerConfig):
    layer: Literal["code", "states", "contexts", "none"] = Field(
        "code",
        description="where the GMVAE goes: code, states, contexts (the default with "
        "attention) or none",
    )
    attention: bool = Field(False, description="use Luong's global attention")
    aligned: bool = Field(
        True, description="true or false: start the attention on the word that is being written"
    )
    lstm_width: int = Field(
        256, ge=2, multiple_of=2, description="the width of the LSTMs and embeddings"
    )
    lstm_layers: int = Field(2, ge=1, description="layers in the encoder, and in the decoder")
    dropout: float = Field(0.1, ge=0, lt=1, description="the network's dropout rate in training")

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
        paper = {**cls.paper, **own, "lstm_width": 1024, "aligned": False}
        return paper | given if given.get("preset") == "paper" else given

    @model_validator(mode="after")
    def _layer_exists(self) -> Self:
        if self.layer != "none" and self.attention == (self.layer == "code"):
            needs = "without" if self.attention else "with"
            raise ValueError(f"The layer {self.layer} is for a network {needs} attention.")
        return self


class ImputerTrainConfig(MicroBatching, GradientCheckpointing, TrainConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 32)
    learning_rate: float = with_default(Optimizer, "learning_rate", 5e-5)
    valid_size: int = with_default(Monitoring, "valid_size", 256)
    masking: Policy | Literal["bert"] = Field(
        "bert", description="how training masks texts: bert, low, medium, high, disrupted, b1 or b2"
    )
    first_steps: int | None = Field(
        None,
        ge=0,
        description="the network's steps before the GMVAE goes in; if not set, as many as after",
    )
    objective: GMVAEObjective = Field(
        "elbo", description="the GMVAE's objective: elbo, iwae or components"
    )
    gmvae_steps: int | None = Field(
        None,
        ge=0,
        description="the GMVAE's steps; if not set, ten for each of --steps, up to 1,000",
    )
    gmvae_documents: int = Field(
        5000, ge=1, description="fit the GMVAE to the states of at most this many texts"
    )
    gmvae_learning_rate: float = Field(3e-4, gt=0, description="the GMVAE's peak learning rate")


class Seq2SeqTrainConfig(ImputerTrainConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 64)
    learning_rate: float = with_default(Optimizer, "learning_rate", 2e-3)
    masking: Policy = Field(
        "b1", description="how training masks texts: low, medium, high, disrupted, b1 or b2"
    )
