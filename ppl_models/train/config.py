"""The settings of training, in small groups. A model combines those that apply to it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ppl_models.settings import Settings, with_default

BUDGETS = ("steps", "epochs", "minutes")
MAY_CHANGE_ON_RESUME = (
    *BUDGETS,
    *("valid_every", "save_every", "precision", "device", "skip_check"),
    *("micro_batch_size", "gradient_checkpointing", "track"),
)
_KL_WEIGHTS = (
    *("rate", "beta", "kl_cycles", "kl_delay"),
    *("free_bits_global", "free_bits_local", "free_bits_each", "free_bits_per_token"),
)


class Budget(Settings):
    steps: int | None = Field(None, ge=0, description="train for this many steps")
    epochs: float | None = Field(
        None, gt=0, description="train for this many epochs; 1 if no budget is set"
    )
    minutes: float | None = Field(
        None, gt=0, description="train for this many minutes, including validation"
    )

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(getattr(self, name) is not None for name in BUDGETS) > 1:
            raise ValueError("Give only one of steps, epochs and minutes.")
        return self

    def minutes_for_each(self, earlier_stages: int) -> float | None:
        """The most time that an earlier stage gets. The last stage keeps at least half."""
        return None if self.minutes is None else self.minutes / 2 / earlier_stages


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


class Machine(Settings):
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="the precision of the large networks: auto, float32, bfloat16 or float16",
    )
    seed: int = Field(0, description="the seed of every random draw")
    device: str = Field("auto", description="the device, such as cpu, cuda, cuda:1 or mps")


class Optimizer(Settings):
    batch_size: int = Field(
        32, ge=1, description="documents in each step, over all processes together"
    )
    learning_rate: float = Field(1e-2, gt=0, description="the peak learning rate")


class TrainConfig(Machine, Monitoring, Optimizer, Budget):
    """What every training has."""


class MicroBatching(Settings):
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


class FreeBits(Settings):
    free_bits_global: float = Field(
        0.0,
        ge=0,
        description="do not push the global latent's KL below this many nats per document",
    )
    free_bits_local: float = Field(
        0.0,
        ge=0,
        description="do not push the local latents' total KL below this many nats per document",
    )


class SVIConfig(MicroBatching, TrainConfig):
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
        changed = self.changed(*_KL_WEIGHTS)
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

    def cycles(self) -> int:
        """How often beta rises."""
        return self.kl_cycles

    def delay(self) -> float:
        """The share of a stage, or of a cycle, in which beta is 0 before it rises."""
        return 0.0

    def changed_objective(self) -> list[str]:
        """The settings of the objective that are not at their defaults."""
        return self.changed("objective", "particles", *_KL_WEIGHTS)


class DefaultTrainConfig(KLTarget, SVIConfig):
    """For a model that declares no settings of its own."""

    new_learning_rate: float | None = Field(
        None,
        gt=0,
        description="if set, the peak learning rate of all but the networks of transformers",
    )
    valid_size: int = with_default(Monitoring, "valid_size", 256)
