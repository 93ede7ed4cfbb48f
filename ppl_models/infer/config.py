"""Settings for estimating log p(x)."""

from typing import Literal

from pydantic import Field

from ppl_models.settings import Settings


class EstimatorConfig(Settings):
    particles: int = Field(32, ge=1, description="draws of the latents for each document")
    estimator: Literal["is", "smc"] = Field(
        "is", description="of log p(x): importance sampling, or smc for sequential Monte Carlo"
    )
    refine: int = Field(0, ge=0, description="first fit the guide to each document for these steps")
