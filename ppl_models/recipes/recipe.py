"""What the rest of the package asks of a kind of model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from ppl_models.recipes.options import Scoring
from ppl_models.settings import Settings
from ppl_models.train.options import Training
from ppl_models.train.stage import Stage


class Course(NamedTuple):
    stages: Sequence[Stage]
    data: dict[str, Any]  # describes the data; a run resumes only with the same "identity"


class Recipe(Protocol):
    model_class: Any
    groups: Sequence[type[Settings]]  # the settings that `read` and `build` take
    defaults: Mapping[str, Any]  # where training's differ for this model

    def read(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> Any:
        """The data in a file."""

    def build(self, settings: Mapping[str, Any], data: Any) -> tuple[Any, nn.Module | None]:
        """A new model for `data`, and its guide."""

    def new_guide(self, model: Any, settings: Mapping[str, Any]) -> nn.Module | None:
        """The guide that `settings` name."""

    def course(
        self,
        model: Any,
        guide: Any,
        train: Any,
        valid: Any,
        options: Training,
        resuming: bool,
        objective: Any,
    ) -> Course:
        """The stages that train the pair. `valid` and the user's own `objective` may be None.

        It may start weights from the data, unless it is `resuming` from stored ones.
        """

    def evaluate(self, model: Any, guide: Any, data: Any, scoring: Scoring) -> Any:
        """The pair's scores on `data`."""
