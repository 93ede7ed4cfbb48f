"""What the rest of the package asks of a kind of model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from ppl_models.data.corpus import Corpus
from ppl_models.data.options import Reading
from ppl_models.recipes.options import Scoring
from ppl_models.settings import Settings
from ppl_models.train.completed import Completed, Past
from ppl_models.train.options import Training
from ppl_models.train.stage import Stage


class Course(NamedTuple):
    stages: Sequence[Stage]
    data: dict[str, Any]  # describes the data; a run resumes only with the same "identity"
    columns: Mapping[str, Any] = {}  # that the documents were read from
    basis: Completed | None = None  # what the stages add to, if they start some things anew
    given_may_win: bool = True  # see `Loop`


class Recipe(ABC):
    model_class: Any
    measures = "density"  # what `evaluate` gives. Runs compare if this is the same
    # The settings that each method takes:
    reading: type[Settings] = Reading
    groups: Sequence[type[Settings]] = ()  # `build`
    training: type[Training] = Training
    scoring: type[Settings] = Scoring
    changeable: Sequence[str] = ()  # the options that `changed` takes

    def changed(self, model: Any, changes: Mapping[str, Any]) -> Any:
        """A trained model with other options, for `train --from`."""
        raise NotImplementedError

    def read(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> Any:
        """The data in a file."""
        return Corpus.read(path, **Reading.pick(settings).model_dump())

    @abstractmethod
    def build(self, settings: Mapping[str, Any], data: Any) -> tuple[Any, nn.Module | None]:
        """A new model for `data`, and its guide."""

    @abstractmethod
    def new_guide(self, model: Any, settings: Mapping[str, Any]) -> nn.Module | None:
        """The guide that `settings` name."""

    @abstractmethod
    def course(
        self,
        model: Any,
        guide: Any,
        train: Any,
        valid: Any,
        options: Any,
        past: Past,
        objective: Any,
    ) -> Course:
        """The stages that train the pair. `valid` and the user's own `objective` may be None.

        It may start weights from the data, unless it is resuming from stored ones.
        """

    @abstractmethod
    def conditions(self, model: Any, data: Any, scoring: Any) -> dict[str, Any]:
        """What two evaluations must share if their scores are to compare. It scores nothing."""

    @abstractmethod
    def evaluate(self, model: Any, guide: Any, data: Any, scoring: Any) -> Any:
        """The pair's scores on `data`."""
