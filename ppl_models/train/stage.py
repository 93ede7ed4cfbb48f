"""What the loop asks of a stage of training."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor


class Stage(Protocol):
    """One objective with its data and optimisers. The weights belong to the loop."""

    name: str
    steps: int | None  # its own length, unless it is the last stage, which the budget counts

    @property
    def steps_per_epoch(self) -> int: ...

    def begin(self, step: int) -> None:
        """Called before its first step, and again if training resumes at a later one."""

    def batches(self, start: int) -> Iterator[Any]:
        """The batches from step `start` on, without end."""

    def schedule(self, step: int, progress: float) -> None:
        """Set rates and weights for this step of the stage, which is this far through it."""

    def step(self, batch: Any) -> dict[str, float]:
        """Update the weights. The metrics have `loss`, and the batch's size in `tokens`."""

    def validate(self) -> dict[str, float] | None:
        """Metrics with a `loss`, or None if there is no data to validate on.

        The best weights are those with the lowest `score`, or `loss` if there is none.
        """

    def latent_gain(self) -> tuple[float, float] | None:
        """What the likelihood gains from a document's own latents over others, and its tokens.

        Both are means over a few documents. It is None if there are no latents.
        """

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...
