"""Settings for choosing a guide, and for scoring."""

import tomllib
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ppl_models.infer.options import Estimating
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


class VectorGuideChoice(GuideChoice):
    guide: str = Field("gmvae", description="gmvae, or FILE.py:Class")


class Scoring(Estimating):
    seed: int = Field(0, description="of every random draw")
    progress: bool = Field(True, description="show a progress bar")


SCORING_FLAGS = ("particles", "estimator", "refine", "seed")
