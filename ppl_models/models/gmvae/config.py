"""The GMVAE's settings."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ppl_models.settings import Settings, with_default
from ppl_models.train.config import Monitoring, Optimizer, SVIConfig

Output = Literal["sample", "noisy", "mean"]
LayerOutput = Literal["sample", "noisy", "mean", "read"]


class GMVAEConfig(Settings):
    preset: Literal["pca", "paper"] = Field(
        "pca", description="pca starts the GMVAE from PCA, and paper has the paper's deep networks"
    )
    z_dim: int | None = Field(
        None,
        ge=1,
        description="dimensions of the GMVAE's z; if not set, half of x's up to 150, or 99% for a "
        "layer that no residual bypasses",
    )
    w_dim: int = Field(16, ge=1, description="dimensions of the GMVAE's w")
    components: int = Field(20, ge=1, description="components of the GMVAE's mixture")
    hidden: int = Field(256, ge=1, description="the width of the GMVAE's networks")
    depth: int = Field(3, ge=1, description="linear layers in each of the GMVAE's networks")
    gmvae_dropout: float = Field(
        0.0, ge=0, lt=1, description="the dropout rate of the GMVAE's networks"
    )
    noise_variance: float | None = Field(
        None,
        gt=0,
        description="the variance of the GMVAE's output noise; if not set, it is learned",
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


class ConditionalConfig(GMVAEConfig):
    conditioning: Literal["a", "b"] = Field(
        "b", description="which latent gets the condition: b for z, or a for w"
    )


class ShapedConfig(ConditionalConfig):
    dim: int = Field(ge=1)
    condition_dim: int = Field(ge=0)


class LayerConfig(Settings):
    output: LayerOutput = Field(
        "sample",
        description="what the layer gives: sample is a reconstruction from a draw of z, noisy adds "
        "noise to that, mean draws nothing, and read leaves the vectors as they are",
    )


GMVAEObjective = Literal["elbo", "iwae", "components"]


class GMVAETrainConfig(SVIConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 256)
    learning_rate: float = with_default(Optimizer, "learning_rate", 3e-4)
    valid_size: int = with_default(Monitoring, "valid_size", 2048)
    objective: GMVAEObjective = Field(  # type: ignore[assignment]
        "elbo",
        description="elbo, iwae for the importance-weighted bound, or components for the "
        "paper's eq. 4",
    )
