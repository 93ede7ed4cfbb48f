"""The settings of what a `Run` does. The command makes flags from them, so no torch here."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ppl_models.data.config import Policy
from ppl_models.infer.config import EstimatorConfig
from ppl_models.settings import Settings

Output = Literal["sample", "noisy", "mean"]
LayerOutput = Literal["sample", "noisy", "mean", "read"]


class _Seeded(Settings):
    seed: int = Field(0, description="the seed of every random draw")


class _Shown(_Seeded):
    progress: bool = Field(True, description="show a progress bar")


class EvalConfig(_Shown, EstimatorConfig):
    """For a likelihood."""


class MaskEvalConfig(_Shown):
    """For a model that is scored on filling masks."""

    masking: Policy = Field(
        "low", description="how to mask the texts: low, medium, high, disrupted, b1 or b2"
    )
    output: LayerOutput | None = Field(
        None, description="what the layer gives: sample, noisy, mean or read"
    )


class ImputeConfig(_Shown):
    output: LayerOutput | None = Field(
        None, description="what the layer gives: sample, noisy, mean or read"
    )
    samples: int | None = Field(
        None,
        ge=1,
        description="draw this many fillings of each text; if not set, take the likeliest words",
    )
    temperature: float = Field(
        1.0, ge=0, description="the samples' temperature; at 0, only the layer varies them"
    )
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
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto, float32 or bfloat16; auto is bfloat16 on a CPU that has it"
    )
    max_length: int = Field(512, ge=1, description="stop a text at this many tokens and markers")
    batch_size: int = Field(32, ge=1, description="texts generated at once")

    @property
    def is_guarded(self) -> bool:
        chosen = self.model_fields_set - {"max_length", "batch_size", "guards", "precision"}
        return not chosen if self.guards is None else self.guards


class SamplingConfig(_Seeded):
    draws: int = Field(16, ge=1, description="how many draws to keep of each document's posterior")


class PosteriorConfig(_Shown, SamplingConfig):
    method: Literal["guide", "ais"] = "guide"


class ReportConfig(_Shown):
    by: str | None = Field(
        None, description="the field to contrast; if not set, the first whose values repeat"
    )
    topics: int | None = Field(
        None, ge=1, description="how many topics; if not set, held-out likelihood chooses"
    )
    decoded: int = Field(
        32, ge=2, description="documents that the decoder reads, to see whether it uses the latents"
    )
    guide_documents: int = Field(
        0, ge=0, description="judge the guide on this many documents, which is slow"
    )
