"""Settings for estimating log p(x)."""

from typing import Literal

from pydantic import Field

from ppl_models.settings import Settings

Estimator = Literal["ais", "is", "smc"]


class EstimatorConfig(Settings):
    particles: int | None = Field(
        None,
        ge=1,
        description="draws of the latents for each document, or chains; if not set, 32, but ais "
        "takes 8 with a stand-in and 256 for a small model",
    )
    estimator: Estimator | None = Field(
        None,
        description="the estimator: ais for annealed importance sampling, is for plain importance "
        "sampling, or smc; if not set, ais for a TextVAE such as ht-hvae, and otherwise is",
    )
    temperatures: int | None = Field(
        None,
        ge=1,
        description="annealing's temperatures; if not set, as many as each document needs, "
        "up to 200, or 1,000 for a small model",
    )
    refine: int = Field(
        0, ge=0, description="first fit the guide to each document for this many steps"
    )
