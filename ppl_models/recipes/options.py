"""Settings for choosing a guide, and for scoring."""

from typing import Literal

from pydantic import Field

from ppl_models.settings import Settings


class GuideChoice(Settings):
    guide: str = Field("mean-field", description="an installed guide's name, or FILE.py:Class")


class Scoring(Settings):
    particles: int = Field(32, ge=1, description="draws of the latents for each document")
    estimator: Literal["is"] = Field("is", description="of log p(x): importance sampling")
    seed: int = Field(0, description="of every random draw")
    progress: bool = Field(True, description="show a progress bar")
