"""What the engine asks of a model. `Model` is all that is required.

Each other class here is one optional part. A model has it by defining its members, and needs no
base class. The built-in models use these and nothing else. docs/how-to/own-model.md explains them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import pandas as pd
from torch import Tensor, nn

from ppl_models.data.config import LengthConfig, MatrixConfig, ReadConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.data.items import Items
from ppl_models.data.lengths import report_skipped
from ppl_models.data.vectors import Rows, Vectors
from ppl_models.errors import InputError
from ppl_models.infer.ais.stand_in import OffersStandIn as OffersStandIn
from ppl_models.run.config import EvalConfig, GenerationConfig, ImputeConfig, Output
from ppl_models.run.finite import require_finite_fields, require_finite_items
from ppl_models.settings import Settings
from ppl_models.train.config import DefaultTrainConfig, TrainConfig

if TYPE_CHECKING:
    from ppl_models.run.job import TrainingJob, TrainingPlan

T = TypeVar("T")


class Model(Protocol):
    """A `torch.nn.Module` with these two methods. It needs no base class.

    It may also have these attributes:

    - `options`: a dict of its constructor's arguments, which a run saves as JSON.
    - `learned_options`: the names of those that come from training, and are no arguments. Its
      `follow_stored` takes them back.
    - `settings`: a `ModelSettings`.
    - `kl_names`: the name under which each site's KL is reported, in place of "kl_" and the site's.
    - `kl_shares`: each site's share of a target for the KL, in place of equal shares.
    - `has_custom_parts`: True if `options` would not build this very model again.

    Examples:
        >>> class Mean(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.loc = torch.nn.Parameter(torch.zeros(()))
        ...
        ...     def collate(self, documents):
        ...         return torch.tensor(documents)
        ...
        ...     def forward(self, batch):
        ...         with pyro.plate("documents", len(batch)):
        ...             pyro.sample("x", pyro.distributions.Normal(self.loc, 1.0), obs=batch)
        >>> ppl.fit(Mean(), None, [0.5, 1.0, 1.5], steps=3)
        <Run of Mean with no guide>
    """

    def collate(self, documents: list[Any]) -> Any:
        """Make a batch.

        Args:
            documents: Some of a corpus's documents, or of the items of any other sequence.
        """

    def forward(self, batch: Any) -> Any:
        """A Pyro model, with its sites in `pyro.plate("documents", n)`.

        Args:
            batch: What `collate` made of n documents.
        """

    __call__: Callable[..., Any]  # which every module has


@dataclass(frozen=True)
class ModelSettings:
    """The groups of settings that a model takes. The command makes its flags from them.

    Args:
        model: Its constructor's arguments.
        training: The settings of `fit`.
        evaluation: Those of `Run.evaluate`.
        reading: Those with which the command reads its data.
        guide: The arguments of its guides.
        default_guide: The installed guide that the command uses unless it is given another. With
            "", the model takes no guide.
        changeable: The options that `train --from` may change, by the method `with_options`.

    Examples:
        >>> settings = ppl.ModelSettings(default_guide="mean-field")
    """

    model: type[Settings] = Settings
    training: type[TrainConfig] = DefaultTrainConfig
    evaluation: type[Settings] = EvalConfig
    reading: type[ReadConfig] | type[MatrixConfig] = ReadConfig
    guide: type[Settings] = Settings
    default_guide: str | None = None
    changeable: Sequence[str] = ()


# Data


@runtime_checkable
class CountsTokens(Protocol):
    def token_count(self, document: Any) -> int:
        """With this, losses are by the token, and a likelihood gives a perplexity."""


@runtime_checkable
class ChoosesDocuments(Protocol):
    def keep(self, data: Any, /) -> Any:
        """The documents as the model takes them, with a warning of any that are left out."""


@runtime_checkable
class FiltersByLength(Protocol):
    def filter_by_length(self, data: Any, lengths: LengthConfig | None = None, /) -> Any:
        """As `keep`, but silently, and with the command's limits on length."""


@runtime_checkable
class GroupsDocuments(Protocol):
    def epoch(self, kept: Any, size: int, seed: int, /) -> Sequence[Sequence[Any]]:
        """The documents of each batch of one epoch, in place of random groups."""


@runtime_checkable
class BuildsFromData(Protocol):
    @classmethod
    def options_from(cls, data: Any, /) -> dict[str, Any]:
        """The constructor's arguments that come from the data, such as a vocabulary."""


# Training


@runtime_checkable
class PlansTraining(Protocol):
    def training_plan(self, job: "TrainingJob", /) -> "TrainingPlan":
        """Its stages, in place of one stage of SVI."""


@runtime_checkable
class MakesObjective(Protocol):
    def make_objective(self, config: Any, /, **particles: Any) -> Any:
        """A Pyro ELBO for these settings, or None for the usual one."""


# Scoring


@runtime_checkable
class GroupsForScoring(Protocol):
    def scoring_groups(self, kept: Any, /) -> Sequence[Sequence[int]]:
        """The places of documents that can be scored together, in place of each one alone."""


@runtime_checkable
class AddsScores(Protocol):
    def more_scores(
        self, guide: Any, kept: Any, table: pd.DataFrame, seed: int, /
    ) -> dict[str, Any]:
        """Further figures. It may also add columns to the table of documents."""


# With the two methods of `OffersStandIn`, annealing runs on a cheap stand-in for the likelihood.


@runtime_checkable
class Simulates(Protocol):
    def simulate(self, documents: Any, /) -> Iterable[tuple[Any, Mapping[str, Tensor]]]:
        """For each of these, a batch of one new document from the model, and its latents."""


@runtime_checkable
class StatesConditions(Protocol):
    def comparison_conditions(self, kept: Any, config: Any, /) -> dict[str, Any]:
        """What else two evaluations must share, if their scores are to compare."""


@runtime_checkable
class ScoresItself(Protocol):
    measures: str  # runs compare only if this is the same

    def scores(self, data: Any, config: Any, /) -> Any:
        """The result of `evaluate`, for a model that is not measured by its likelihood."""


# Storing


@runtime_checkable
class GivesExample(Protocol):
    def example_batch(self) -> Any:
        """Any batch. With it, saving finds a guide's parameters that only Pyro's store holds."""


@runtime_checkable
class FollowsStoredRun(Protocol):
    def follow_stored(self, options: Mapping[str, Any], networks: Mapping[str, Path], /) -> None:
        """Take over what a stored run has beside its weights, when it is loaded into this model."""


@runtime_checkable
class DescribesNetwork(Protocol):
    """Any submodule. While a run loads, `stored_folder(source)` gives the folder back."""

    source: str

    def save_description(self, folder: Path, /) -> None:
        """Write what it takes to build the network again, such as its configuration."""


# What else a `Run` offers


@runtime_checkable
class Generates(Protocol):
    """generate text"""

    def generator_for(self, guide: Any, seed: int | None, config: GenerationConfig, /) -> Any:
        """An object with those that it supports of `Run`'s methods for generating."""


@runtime_checkable
class Encodes(Protocol):
    def code_sites(self, batch: Any, /) -> None:
        """For a model with no guide: a program that samples what `embed` is to give."""


@runtime_checkable
class Imputes(Protocol):
    """fill masks"""

    def impute(self, texts: Iterable[Any], config: ImputeConfig, /) -> list[Any]: ...


@runtime_checkable
class ModelsVectors(Protocol):
    """sample or reconstruct vectors"""

    def sample_vectors(self, n: int | None, condition: Any, noisy: bool, /) -> Tensor: ...

    def reconstruct_vectors(self, guide: Any, vectors: Any, output: Output, /) -> Tensor: ...


@runtime_checkable
class HasLayer(Protocol):
    """show what its layer is given"""

    def layer_and_inputs(self, texts: Any, seed: int, /) -> tuple[Any, Any, list[Rows], Any]:
        """The layer's model and guide, the vectors that it gets, and each one's token or None."""

    def log_density(self, texts: Any, seed: int, /) -> Any:
        """How likely the layer's model finds each text and each token."""


def require_model(model: Model) -> None:
    if not isinstance(model, nn.Module) or not callable(getattr(model, "collate", None)):
        given = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise InputError(
            "A model is a torch.nn.Module with the methods collate(documents) and forward(batch). "
            f"This is {given}{' with no collate' * isinstance(model, nn.Module)}."
        )


def require(model: Model, ability: type) -> Any:
    if not isinstance(model, ability):
        raise InputError(f"A model of the kind {kind_of(model)} cannot {ability.__doc__}.")
    return model


def require_guide(guide: T | None) -> T:
    if guide is None:
        raise InputError(
            "This needs the model's guide. A run keeps a custom guide's weights but not its "
            "code: pass --guide FILE.py:Class, or load(path, guide=Class)."
        )
    return guide


def kind_of(model: Model) -> str:
    """Its name in messages and in a stored run. A subclass of one of ours has its parent's."""
    kind = getattr(model, "kind", None)
    return kind if isinstance(kind, str) else type(model).__name__


def settings_of(model: Model) -> ModelSettings:
    """Of a model or its class."""
    settings = getattr(model, "settings", None)
    return settings if isinstance(settings, ModelSettings) else ModelSettings()


def options_of(module: Any) -> dict[str, Any]:
    options = getattr(module, "options", None)
    return options if isinstance(options, dict) else {}


def learned_options_of(model: Any) -> Sequence[str]:
    return getattr(model, "learned_options", ())


def kl_names_of(model: Model, sites: Iterable[str]) -> dict[str, str]:
    return {site: getattr(model, "kl_names", {}).get(site, f"kl_{site}") for site in sites}


def kept_by(model: Model, data: Any) -> Any:
    """The documents that the model takes, as a Corpus, Vectors or Items. There must be some."""
    if isinstance(model, ChoosesDocuments):
        data = model.keep(data)
    elif isinstance(data, Corpus):
        report_skipped(data)
    elif isinstance(data, Vectors):
        data = data.rows().x
    if not isinstance(data, Corpus | Vectors | Items):
        data = Items(data)
        data = (
            Corpus(data) if data and all(isinstance(each, Document) for each in data[:1]) else data
        )
    if not len(data):
        raise InputError("There is no document to use.")
    if isinstance(data, Corpus):
        require_finite_fields(model, data)
    elif isinstance(data, Items):  # `Vectors` check their rows as they read them
        require_finite_items(model, data)
    return data


def filtered_by_length(model: Model, data: T, lengths: LengthConfig) -> T:
    if isinstance(model, FiltersByLength):
        return model.filter_by_length(data, lengths)
    for name in lengths.changed("min_tokens", "max_tokens", "split_long"):
        raise InputError(f"A model of the kind {kind_of(model)} takes no {name}.")
    return data
