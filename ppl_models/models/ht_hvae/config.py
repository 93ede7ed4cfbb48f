"""HT-HVAE's settings, and what its preset `paper` changes."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from ppl_models.text.config import DecoderConfig, FineTuningConfig, FirstStage, FreeBits
from ppl_models.train.config import GradientCheckpointing

PAPER_MODEL = {"global_dim": 32, "plan_dim": 256}
PAPER_ENCODER = {"encoder": "scratch", "encoder_width": 128}


def _as_names(given: object) -> object:
    return [given] if isinstance(given, str) else given or None


class HTHVAEConfig(DecoderConfig):
    global_dim: int = Field(64, ge=1, description="dimensions of z_t")
    local_dim: int = Field(32, ge=1, description="dimensions of each z_i")
    plan_dim: int = Field(128, ge=1, description="width of a sentence's plan")
    clusters: int | None = Field(
        None, ge=2, description="make p(z_t) a mixture of this many Gaussians"
    )
    covariates: Annotated[list[str] | None, BeforeValidator(_as_names)] = Field(
        None,
        description="a field, categorical or numeric, on which p(z_t) depends; repeat for more",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return PAPER_MODEL | given if given.get("preset") == "paper" else given


class HTHVAETrainConfig(FirstStage, GradientCheckpointing, FreeBits, FineTuningConfig):
    """Those of both stages."""
