"""The settings of training, in small groups. A model combines those that apply to it."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ppl_models.settings import Seeded, Settings, with_default

BUDGETS = ("steps", "epochs", "minutes")
MAY_CHANGE_ON_RESUME = (
    *BUDGETS,
    *("patience", "valid_every", "save_every", "precision", "device", "skip_check"),
    *("micro_batch_size", "gradient_checkpointing", "track"),
)


class Budget(Settings):
    steps: int | None = Field(None, ge=0, description="train for this many steps")
    epochs: float | None = Field(
        None, gt=0, description="train for this many epochs; 1 if no budget is set"
    )
    minutes: float | None = Field(
        None, gt=0, description="finish in this many minutes after the data is read"
    )
    patience: int | None = Field(
        None, ge=1, description="end a stage after this many validations with no gain"
    )

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(getattr(self, name) is not None for name in BUDGETS) > 1:
            raise ValueError("Give only one of steps, epochs and minutes.")
        return self


class Monitoring(Settings):
    valid_every: int | None = Field(
        None, ge=1, description="steps between validations; if not set, it follows from the budget"
    )
    valid_size: int = Field(64, ge=0, description="the most documents to validate on")
    save_every: int | None = Field(
        None, ge=1, description="steps between checkpoints; if not set, every five minutes"
    )
    track: Literal["tensorboard", "wandb"] | None = Field(
        None, description="also send the metrics to tensorboard or wandb"
    )


class Machine(Seeded):
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="the precision of the large networks: auto, float32, bfloat16 or float16",
    )
    device: str = Field("auto", description="the device, such as cpu, cuda, cuda:1 or mps")


class Optimizer(Settings):
    batch_size: int = Field(
        32, ge=1, description="documents in each step, over all processes together"
    )
    learning_rate: float = Field(1e-2, gt=0, description="the peak learning rate")


class TrainConfig(Machine, Monitoring, Optimizer, Budget):
    """What every training has."""

    @property
    def trains_guide_alone(self) -> bool:
        return False


def batch_size_by_tokens() -> Any:
    """The field `batch_size`, for a model that counts tokens."""
    about = "documents in each step; if not set, it follows from their length"
    return Field(None, ge=1, description=about)


class Gradients(Settings):
    exact_gradients: bool = Field(
        False, description="never save work on a large vocabulary by sampling its gradient"
    )
    micro_batch_size: int | None = Field(
        None, ge=1, description="to save memory, take a batch in parts of at most this size"
    )


class GradientCheckpointing(Settings):
    gradient_checkpointing: bool = Field(
        False, description="to save memory, compute pretrained layers again for their gradient"
    )


class KLTarget(Settings):
    rate: float | None = Field(
        None,
        gt=0,
        description="hold the KL at this many nats per document; if not set, the ELBO decides",
    )


class NewWeights(Settings):
    new_learning_rate: float | None = Field(
        None, gt=0, description="the peak learning rate of the weights that are not pretrained"
    )


class SVIConfig(Gradients, TrainConfig):
    """What a model that trains with a guide has beside that: its objective, and the KL's weight."""

    objective: Literal["elbo", "iwae"] = Field(
        "elbo", description="elbo, or iwae for the importance-weighted bound"
    )
    particles: int | None = Field(
        None, ge=1, description="draws for each document; if not set, 1, or 4 for iwae"
    )
    beta: float = Field(1.0, ge=0, description="the weight on the KL after its warm-up")
    kl_warmup: float = Field(
        0.0,
        ge=0,
        le=1,
        description="the share of the first stage, or of a cycle, in which the KL's weight rises",
    )
    kl_cycles: int = Field(
        1, ge=1, description="if above 1, the KL's weight rises from 0 this often in every stage"
    )
    freeze_model: bool = Field(False, description="train the guide alone")
    skip_check: bool = Field(False, description="do not run check_guide first")

    @model_validator(mode="after")
    def _one_way_to_weigh_the_kl(self) -> Self:
        changed = self._changed_kl_weights()
        if self.objective != "elbo" and changed:
            raise ValueError(
                f"The objective {self.objective} has no KL term to weigh, so it takes no "
                f"{changed[0]}."
            )
        if self.kl_cycles > 1 and not self.kl_warmup:
            raise ValueError("kl_cycles needs a kl_warmup above 0, or beta would never fall.")
        if "rate" in changed and len(changed) > 1:
            raise ValueError(
                f"rate sets the weight on the KL by itself, so it takes no {changed[1]}."
            )
        return self

    @property
    def trains_guide_alone(self) -> bool:
        return self.freeze_model

    def cycles(self) -> int:
        """How often beta rises."""
        return self.kl_cycles

    def delay(self) -> float:
        """The share of a stage, or of a cycle, in which beta is 0 before it rises."""
        return 0.0

    def free_bits(self, kl_name: str) -> float:
        """For the site whose KL is reported under this name."""
        return 0.0

    def changed_objective(self) -> list[str]:
        """The settings of the objective that are not at their defaults."""
        return self.changed("objective", "particles") + self._changed_kl_weights()

    def _changed_kl_weights(self) -> list[str]:
        """A model's own such settings begin with "kl_" or "free_bits"."""
        own = (name for name in type(self).model_fields if name.startswith(("kl_", "free_bits")))
        return self.changed("rate", "beta", *(name for name in own if name != "kl_warmup"))


class DefaultTrainConfig(NewWeights, KLTarget, SVIConfig):
    """For a model that declares no settings of its own."""

    valid_size: int = with_default(Monitoring, "valid_size", 256)
