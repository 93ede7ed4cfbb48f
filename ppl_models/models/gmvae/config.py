"""The GMVAE's settings."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ppl_models.run.config import LayerOutput
from ppl_models.settings import Settings, with_default
from ppl_models.train.config import Monitoring, Optimizer, SVIConfig


class GMVAEConfig(Settings):
    preset: Literal["pca", "paper"] = Field(
        "pca", description="or paper: deep networks on raw vectors, with no start from PCA"
    )
    z_dim: int | None = Field(
        None,
        ge=1,
        description="of the GMVAE's z; if not set, half of x's up to 150, or 99% of them for a "
        "layer that no residual bypasses",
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


class ConditionalConfig(GMVAEConfig):
    conditioning: Literal["a", "b"] = Field(
        "b", description="b conditions z on the condition, and a conditions w"
    )


class ShapedConfig(ConditionalConfig):
    dim: int = Field(ge=1)
    condition_dim: int = Field(ge=0)


class LayerConfig(Settings):
    output: LayerOutput = Field(
        "sample",
        description="the decoder's mean at a draw of z; noisy adds its noise; mean draws nothing; "
        "read changes nothing",
    )


GMVAEObjective = Literal["elbo", "iwae", "components"]


class GMVAETrainConfig(SVIConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 256)
    learning_rate: float = with_default(Optimizer, "learning_rate", 3e-4)
    valid_size: int = with_default(Monitoring, "valid_size", 2048)
    objective: GMVAEObjective = Field(  # type: ignore[assignment]
        "elbo", description="or iwae: the importance-weighted bound; or components: eq. 4"
    )
