"""The settings of a model, and of what a `Run` does. They make flags, so no torch here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from ppl_models.data.config import MatrixConfig, ReadConfig
from ppl_models.infer.config import EstimatorConfig
from ppl_models.settings import Seeded, Settings
from ppl_models.train.config import DefaultTrainConfig, TrainConfig


class WithProgress(Seeded):
    progress: bool = Field(True, description="show a progress bar")


class EvalConfig(WithProgress, EstimatorConfig):
    """For a likelihood."""


class GenerationConfig(Settings):
    temperature: float = Field(
        1.0, ge=0, description="divides the logits; 0 always takes the likeliest token"
    )
    top_k: int = Field(50, ge=0, description="draw from this many likeliest tokens; 0 for all")
    top_p: float = Field(
        1.0, gt=0, le=1, description="draw from the likeliest tokens that hold this probability"
    )
    min_p: float = Field(
        0.0, ge=0, le=1, description="draw from tokens with this share of the likeliest's chance"
    )
    repetition_penalty: float = Field(
        1.0, gt=0, description="multiplies the log-probability of each token that has been used"
    )
    no_repeat_ngram_size: int = Field(
        0, ge=0, description="never repeat this many tokens in a row; 0 allows any"
    )
    guards: bool | None = Field(
        None,
        description="true or false: guard against loops; if not set, true unless another option "
        "of sampling is set",
    )
    guidance: float = Field(1.0, ge=0, description="multiplies the latents' term in the logits")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto, float32 or bfloat16; auto is bfloat16 on a CPU that has it"
    )
    max_length: int = Field(512, ge=1, description="stop a text at this many tokens and markers")
    batch_size: int = Field(32, ge=1, description="texts generated at once")

    @property
    def is_guarded(self) -> bool:
        neutral = {"max_length", "batch_size", "guards", "guidance", "precision"}
        chosen = self.model_fields_set - neutral
        return not chosen if self.guards is None else self.guards


class SamplingConfig(Seeded):
    draws: int = Field(16, ge=1, description="how many draws to keep of each document's posterior")


class PosteriorConfig(WithProgress, SamplingConfig):
    method: Literal["guide", "ais"] = "guide"


class TopicsConfig(WithProgress):
    by: str | None = Field(
        None, description="the field to contrast; if not set, the first whose values repeat"
    )
    topics: int | None = Field(
        None, ge=1, description="how many topics; if not set, as many as recur in refits"
    )
    cluster: str | None = Field(
        None, description="a field whose groups are the independent units of the intervals"
    )


class NewTopicsConfig(TopicsConfig):
    stop_words: list[str] | None = Field(
        None, description="a word that is not to name a topic; repeat for more"
    )


class ReportConfig(TopicsConfig):
    decoded: int = Field(
        16, ge=2, description="documents that the decoder reads, to see whether it uses the latents"
    )
    guide_documents: int = Field(
        0, ge=0, description="judge the guide on this many documents, which is slow"
    )


@dataclass(frozen=True)
class ModelSettings:
    """The groups of settings that a model takes. The command makes its flags from them.

    Args:
        model: Its constructor's arguments.
        training: The settings of `fit`.
        evaluation: Those of `Run.evaluate`.
        reading: Those with which the command reads its data.
        guide: The arguments of its guides.
        default_guide: The installed guide that the command uses unless it is given another. With
            "", the model takes no guide.
        changeable: The options that `train --from` may change, by the method `with_options`.

    Examples:
        >>> settings = ppl.ModelSettings(default_guide="mean-field")
    """

    model: type[Settings] = Settings
    training: type[TrainConfig] = DefaultTrainConfig
    evaluation: type[Settings] = EvalConfig
    reading: type[ReadConfig] | type[MatrixConfig] = ReadConfig
    guide: type[Settings] = Settings
    default_guide: str | None = None
    changeable: Sequence[str] = ()


def settings_of(model: object) -> ModelSettings:
    """Of a model or its class."""
    settings = getattr(model, "settings", None)
    return settings if isinstance(settings, ModelSettings) else ModelSettings()
