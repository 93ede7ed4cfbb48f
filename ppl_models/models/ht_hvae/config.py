"""HT-HVAE's settings, and what its preset `paper` changes."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from ppl_models.text.config import PlanConfig

PAPER_MODEL = {"global_dim": 32, "plan_dim": 256}


def _as_names(given: object) -> object:
    return [given] if isinstance(given, str) else given or None


class HTHVAEConfig(PlanConfig):
    global_dim: int = Field(64, ge=1, description="dimensions of z_t")
    local_dim: int = Field(32, ge=1, description="dimensions of each z_i")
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
