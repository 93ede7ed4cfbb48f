"""Settings for choosing a guide, for scoring and for imputing."""

import tomllib
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ppl_models.data.options import Policy
from ppl_models.infer.options import Estimating
from ppl_models.models.options import Output
from ppl_models.settings import Settings


def _as_table(given: object) -> object:
    return tomllib.loads(f"table = {{{given}}}")["table"] if isinstance(given, str) else given


class GuideChoice(Settings):
    guide: str = Field(
        "mean-field", description="mean-field, structured, low-rank, flow, or FILE.py:Class"
    )
    guide_options: Annotated[dict[str, Any] | None, BeforeValidator(_as_table)] = Field(
        None, description="the guide's own, in TOML, such as 'rank = 4' or 'size = 2, mode = \"a\"'"
    )


class DocumentGuideChoice(GuideChoice):
    guide: str = Field("document", description="document, or FILE.py:Class")


class VectorGuideChoice(GuideChoice):
    guide: str = Field("gmvae", description="gmvae, or FILE.py:Class")


class Scoring(Estimating):
    seed: int = Field(0, description="of every random draw")
    progress: bool = Field(True, description="show a progress bar")


class _WithLayer(Settings):
    output: Output | None = Field(None, description="the layer's: sample, noisy or mean")
    seed: int = Field(0, description="of every random draw")
    progress: bool = Field(True, description="show a progress bar")


class HoleScoring(_WithLayer):
    masking: Policy = Field("low", description="low, medium, high, disrupted, b1 or b2")


class Imputing(_WithLayer):
    samples: int | None = Field(
        None, ge=1, description="draw this many for each text; if not set, take the likeliest words"
    )
    temperature: float = Field(1.0, ge=0, description="of the samples; at 0, only the layer varies")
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


class Drawing(Settings):
    draws: int = Field(16, ge=1, description="from each document's posterior")
    seed: int = Field(0, description="of every random draw")


class Reporting(Settings):
    by: str | None = Field(
        None, description="the field to map and predict; if not set, the first whose values repeat"
    )
    guide_documents: int = Field(
        0, ge=0, description="judge the guide on this many, each read 100 times by the decoder"
    )
    seed: int = Field(0, description="of every random draw")
    progress: bool = Field(True, description="show a progress bar")


SCORING_FLAGS = ("particles", "estimator", "refine", "seed", "masking", "output")
