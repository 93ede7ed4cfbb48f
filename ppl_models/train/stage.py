"""What the loop asks of a stage of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ppl_models import processes
from ppl_models.errors import InputError
from ppl_models.train.loader import Loader
from ppl_models.train.state import Record

Metric = Callable[[Any, Any, Any], Tensor]  # metric(model, guide, batch) -> [documents]
Review = Callable[[Sequence[Record]], Iterable[str]]  # from the history to warnings

_TAKEN = ("stage", "step", "split", "score", "best", "given")


class Stage(ABC):
    """One objective, with its data and its optimiser.

    Attributes:
        name: Its name in the history.
        steps: Its greatest length, unless it is the last stage, which the budget counts.
        loader: Its batches.
        trained: The weights that it changes.
        review: What it has to say once training has finished.
    """

    name: str
    steps: int | None = None
    review: Review | None = None
    loader: Loader
    trained: Sequence[nn.Parameter]

    @cached_property
    def steps_per_epoch(self) -> int:
        return len(self.loader.epoch(0))

    @abstractmethod
    def running(self) -> AbstractContextManager[object]:
        """What holds for all of its steps and validations, such as the precision."""

    @abstractmethod
    def begin(self, step: int) -> None:
        """Is called before its first step, and again if training resumes at a later one."""

    @abstractmethod
    def step(self, documents: Any, step: int, progress: float) -> dict[str, float]:
        """Train on one group of documents, this far from 0 to 1 through the stage.

        The result has the `loss`, and the group's size in `documents` and `tokens`.
        """

    @abstractmethod
    def validate(self, groups: Sequence[Any]) -> dict[str, float]:
        """The same figures for these groups. The best weights have the lowest `score` or `loss`."""

    @property
    def warmth(self) -> float:
        """The last step's beta over its peak. Below 1, validation scores another objective."""
        return 1.0

    @abstractmethod
    def latent_gain(self) -> tuple[float, float] | None:
        """What the likelihood gains from a document's own latents over others, and its tokens.

        Both are means over a few documents. It is None if there are no latents.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


def with_metrics(
    figures: dict[str, float],
    metrics: Mapping[str, Metric],
    model: Any,
    guide: Any,
    batches: Sequence[tuple[int, Any]],
) -> dict[str, float]:
    """A validation's figures with the user's metrics. Each batch comes with its size."""
    if not metrics:
        return figures
    if taken := [n for n in metrics if n in figures or n in _TAKEN or n.startswith("kl_")]:
        raise InputError(f"The records use the name {taken[0]}. Give that metric another.")
    totals = dict.fromkeys(metrics, 0.0)
    for size, batch in batches:
        for name, metric in metrics.items():
            values = torch.as_tensor(metric(model, guide, batch))
            if values.shape != (size,):
                raise InputError(
                    f"The metric {name} must give one value for each document. For {size} "
                    f"documents, it gave the shape {list(values.shape)}."
                )
            totals[name] += values.cpu().double().sum().item()
    *sums, documents = processes.summed([*totals.values(), sum(size for size, _ in batches)])
    return figures | {name: total / documents for name, total in zip(metrics, sums, strict=True)}
