"""The settings of a training run."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ppl_models.data.options import Policy
from ppl_models.settings import Settings


class Training(Settings):
    unused: ClassVar[tuple[str, ...]] = ()  # by the model that a subclass is for

    steps: int | None = Field(None, ge=0, description="train for this many steps")
    epochs: float | None = Field(
        None, gt=0, description="or this many epochs; 1 if no budget is set"
    )
    minutes: float | None = Field(None, gt=0, description="or this long, validation included")
    batch_size: int = Field(4, ge=1, description="documents a step, in all processes together")
    micro_batch_size: int | None = Field(
        None, ge=1, description="to save memory, take a batch in parts of at most this size"
    )
    gradient_checkpointing: bool = Field(
        False, description="to save memory, compute pretrained layers again for their gradient"
    )
    learning_rate: float = Field(2e-4, gt=0, description="the peak, for the pretrained decoder")
    encoder_learning_rate: float = Field(
        2e-5, gt=0, description="the peak, for a guide's pretrained encoder"
    )
    new_learning_rate: float = Field(1e-3, gt=0, description="the peak, for all other weights")
    topic_steps: int | None = Field(
        None, ge=0, description="of the stage without the decoder; if not set, by the corpus's size"
    )
    rate: float | None = Field(
        None, gt=0, description="hold the KL at this many nats a document; if not set, the ELBO's"
    )
    objective: Literal["elbo", "iwae", "components"] = Field(
        "elbo", description="or iwae: the importance-weighted bound; or a GMVAE's eq. 4: components"
    )
    particles: int | None = Field(
        None, ge=1, description="draws for each document; if not set, 1, or 4 for iwae"
    )
    beta: float = Field(1.0, ge=0, description="the weight on the KL, once it has risen")
    kl_warmup: float = Field(
        0.5,
        ge=0,
        le=1,
        description="the share of the first stage, or of a cycle, in which it rises",
    )
    kl_cycles: int = Field(1, ge=1, description="above 1, it rises this often in every stage")
    free_bits_global: float = Field(
        0.0, ge=0, description="nats a document below which z_t's KL is not pushed"
    )
    free_bits_local: float = Field(0.0, ge=0, description="the same for all z_i together")
    freeze_model: bool = Field(False, description="train the guide alone")
    skip_check: bool = Field(False, description="do not run check_guide first")
    valid_every: int | None = Field(
        None, ge=1, description="steps between validations; if not set, by the budget and the epoch"
    )
    valid_size: int = Field(64, ge=0, description="the most documents to validate on")
    save_every: int | None = Field(
        None, ge=1, description="steps between checkpoints; if not set, every five minutes"
    )
    track: Literal["tensorboard", "wandb"] | None = Field(
        None, description="also send the metrics to tensorboard or wandb"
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

    @model_validator(mode="after")
    def _one_way_to_weigh_the_kl(self) -> Self:
        changed = [name for name in self.changed_objective() if name in _KL_WEIGHTS]
        if self.objective != "elbo" and changed:
            raise ValueError(
                f"The objective {self.objective} has no KL term to weigh, so it takes no "
                f"{changed[0]}."
            )
        if self.kl_cycles > 1 and not self.kl_warmup:
            raise ValueError("kl_cycles needs a kl_warmup above 0, or beta would never fall.")
        if self.rate is not None and len(changed) > 1:
            raise ValueError(
                f"rate sets the weight on the KL by itself, so it takes no {changed[1]}."
            )
        return self

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        for name in self.changed(*self.unused):
            raise ValueError(f"{name} is not a setting of this kind of model.")
        return self

    def minutes_for_each(self, earlier_stages: int) -> float | None:
        """The most time that an earlier stage gets. The last stage keeps at least half."""
        return None if self.minutes is None else self.minutes / 2 / earlier_stages

    def rate_of_new_weights(self) -> float:
        return self.new_learning_rate

    def cycles_and_floor(self) -> tuple[int, float]:
        """Beta's cycles, and the nats below which each dimension's KL is not pushed."""
        return self.kl_cycles, 0.0

    def changed_objective(self) -> list[str]:
        """The settings of the objective that are not at their defaults."""
        return self.changed("objective", "particles", *_KL_WEIGHTS)

    def changed(self, *names: str) -> list[str]:
        fields = type(self).model_fields
        present = (name for name in names if name in fields)
        return [name for name in present if getattr(self, name) != fields[name].default]


def _default(name: str, value: object) -> Any:
    """Training's field of this name, with another default."""
    about = Training.model_fields[name]
    field: Any = Field(value, description=about.description)
    field.metadata = about.metadata
    return field


class OptimusTraining(Training):
    # Checkpointed layers drop their cache, which holds the memory.
    unused = ("topic_steps", "free_bits_local", "gradient_checkpointing")
    kl_cycles: int = _default("kl_cycles", 4)
    free_bits_each: float = Field(
        0.5, ge=0, description="nats below which the KL of each dimension is not pushed"
    )

    def cycles_and_floor(self) -> tuple[int, float]:
        """Both keep a decoder from giving up on z. A frozen one cannot, and a rate does it too."""
        if self.freeze_model or self.rate is not None:
            return 1, 0.0
        return self.kl_cycles, self.free_bits_each


class HVAETraining(Training):
    unused = ("new_learning_rate", "topic_steps")
    batch_size: int = _default("batch_size", 16)
    learning_rate: float = Field(3e-3, gt=0, description="the peak, for new weights")

    def rate_of_new_weights(self) -> float:
        return self.learning_rate


class ARAETraining(Training):
    unused = (
        *("new_learning_rate", "topic_steps", "rate", "objective", "particles", "beta"),
        *("kl_warmup", "kl_cycles", "free_bits_global", "free_bits_local", "freeze_model"),
        *("skip_check", "micro_batch_size", "gradient_checkpointing", "encoder_learning_rate"),
    )
    batch_size: int = _default("batch_size", 16)
    learning_rate: float = Field(3e-3, gt=0, description="the peak")


class LinearGaussianTraining(Training):
    unused = ("learning_rate", "encoder_learning_rate", "topic_steps")
    batch_size: int = _default("batch_size", 64)
    new_learning_rate: float = _default("new_learning_rate", 1e-2)
    kl_warmup: float = _default("kl_warmup", 0.0)
    precision: Literal["auto", "float32", "bfloat16"] = _default("precision", "float32")


class GMVAETraining(Training):
    unused = (
        *("new_learning_rate", "encoder_learning_rate", "topic_steps", "rate"),
        *("free_bits_global", "free_bits_local"),
    )
    batch_size: int = _default("batch_size", 256)
    learning_rate: float = _default("learning_rate", 3e-4)
    kl_warmup: float = _default("kl_warmup", 0.0)
    valid_size: int = _default("valid_size", 2048)


class ImputerTraining(Training):
    unused = (
        *("new_learning_rate", "topic_steps", "rate", "particles", "beta", "kl_warmup"),
        *("kl_cycles", "free_bits_global", "free_bits_local", "freeze_model", "skip_check"),
        "encoder_learning_rate",
    )
    batch_size: int = _default("batch_size", 32)
    learning_rate: float = _default("learning_rate", 5e-5)
    valid_size: int = _default("valid_size", 256)
    masking: Policy | Literal["bert"] = Field(
        "bert", description="in training: bert, low, medium, high, disrupted, b1 or b2"
    )
    first_steps: int | None = Field(
        None, ge=0, description="of the network, before the GMVAE; if not set, as many as after it"
    )
    gmvae_steps: int | None = Field(
        None, ge=0, description="of the GMVAE; if not set, ten for each of --steps, up to 1,000"
    )
    gmvae_documents: int = Field(5000, ge=1, description="the most whose states it is fitted to")
    gmvae_learning_rate: float = Field(3e-4, gt=0, description="its peak")


class Seq2SeqTraining(ImputerTraining):
    batch_size: int = _default("batch_size", 64)
    learning_rate: float = _default("learning_rate", 2e-3)
    masking: Policy = Field("b1", description=ImputerTraining.model_fields["masking"].description)


_KL_WEIGHTS = ("rate", "beta", "kl_cycles", "free_bits_global", "free_bits_local", "free_bits_each")
BUDGETS = ("steps", "epochs", "minutes")
MAY_CHANGE_ON_RESUME = (
    *BUDGETS,
    *("valid_every", "save_every", "precision", "device", "skip_check"),
    *("micro_batch_size", "gradient_checkpointing", "track"),
)
