"""The settings of NoRBERT and seq2seq."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ppl_models.data.config import Policy
from ppl_models.models.gmvae.config import GMVAEConfig, GMVAEObjective, LayerConfig, LayerOutput
from ppl_models.run.config import WithProgress
from ppl_models.settings import with_default
from ppl_models.text.config import DEFAULT_BERT, Name
from ppl_models.train.config import (
    GradientCheckpointing,
    Gradients,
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


class ImputerTrainConfig(Gradients, GradientCheckpointing, TrainConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 32)
    learning_rate: float = with_default(Optimizer, "learning_rate", 5e-5)
    valid_size: int = with_default(Monitoring, "valid_size", 256)
    masking: Policy | Literal["bert"] = Field(
        "bert", description="how training masks texts: bert, low, medium, high, disrupted, b1 or b2"
    )
    first_steps: int | None = Field(
        None,
        ge=0,
        description="the most steps before the GMVAE goes in; if not set, as many as after",
    )
    objective: GMVAEObjective = Field(
        "elbo", description="the GMVAE's objective: elbo, iwae or components"
    )
    gmvae_steps: int | None = Field(
        None,
        ge=0,
        description="the GMVAE's most steps; if not set, ten for each of --steps, up to 1,000",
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


class _WithOutput(WithProgress):
    output: LayerOutput | None = Field(
        None, description="what the layer gives: sample, noisy, mean or read"
    )


class MaskEvalConfig(_WithOutput):
    """For a model that is scored on filling masks."""

    masking: Policy = Field(
        "low", description="how to mask the texts: low, medium, high, disrupted, b1 or b2"
    )


class ImputeConfig(_WithOutput):
    samples: int | None = Field(
        None,
        ge=1,
        description="draw this many fillings of each text; if not set, take the likeliest words",
    )
    temperature: float = Field(
        1.0, ge=0, description="the samples' temperature; at 0, only the layer varies them"
    )
    top: int = Field(0, ge=0, description="also give this many alternatives for each mask")
    masking: Literal["low", "medium", "high", "b1", "b2"] | None = Field(
        None, description="first hide words by this policy: low, medium, high, b1 or b2"
    )
    rewrite: bool = Field(False, description="let the model change the other words too")

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.rewrite and self.top:
            raise ValueError("top is for masks alone, so it does not go with rewrite.")
        if self.samples is None and self.temperature != 1:
            raise ValueError("temperature goes with samples.")
        return self
