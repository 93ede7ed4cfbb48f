"""The settings of a training run."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ppl_models.settings import Settings


class Training(Settings):
    steps: int | None = Field(None, ge=0, description="train for this many steps")
    epochs: float | None = Field(
        None, gt=0, description="or this many epochs; 1 if no budget is set"
    )
    minutes: float | None = Field(None, gt=0, description="or this long, validation included")
    batch_size: int = Field(4, ge=1, description="documents a step")
    learning_rate: float = Field(2e-4, gt=0, description="the peak, for pretrained weights")
    new_learning_rate: float = Field(1e-3, gt=0, description="the peak, for all other weights")
    topic_steps: int | None = Field(
        None, ge=0, description="of the stage without the decoder; if not set, by the corpus's size"
    )
    rate: float | None = Field(
        None, gt=0, description="hold the KL at this many nats a document; if not set, the ELBO's"
    )
    kl_warmup: float = Field(
        0.5, ge=0, le=1, description="the share of the first stage in which beta rises from 0 to 1"
    )
    valid_every: int | None = Field(
        None, ge=1, description="steps between validations; if not set, an epoch, within 20 to 100"
    )
    valid_size: int = Field(64, ge=0, description="the most documents to validate on")
    save_every: int | None = Field(
        None, ge=1, description="steps between checkpoints; if not set, every five minutes"
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="of the large networks, in training"
    )
    seed: int = Field(0, description="of every random draw")
    device: str = Field("auto", description="such as cpu, cuda, cuda:1 or mps")

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(getattr(self, name) is not None for name in BUDGETS) > 1:
            raise ValueError("Give only one of steps, epochs and minutes.")
        return self


BUDGETS = ("steps", "epochs", "minutes")
MAY_CHANGE_ON_RESUME = (*BUDGETS, "valid_every", "save_every", "precision", "device")
