"""Settings for drawing text from a decoder."""

from pydantic import Field

from ppl_models.settings import Settings


class Sampling(Settings):
    temperature: float = Field(1.0, ge=0, description="0 always takes the likeliest token")
    top_k: int = Field(50, ge=0, description="draw from this many likeliest tokens; 0 for all")
    top_p: float = Field(
        1.0, gt=0, le=1, description="draw from the likeliest tokens that hold this probability"
    )
    max_length: int = Field(512, ge=1, description="stop a text at this many tokens and markers")
    batch_size: int = Field(32, ge=1, description="texts written at once")
