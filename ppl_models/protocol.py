"""All that the engine asks of a model. docs/how-to/own-model.md explains it.

`Model` is what is required, and `OptionalMethods` lists the rest. An optional method counts only
if the model's class defines it, so `self.epoch = 0` or `self.keep = nn.Dropout()` means nothing.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from ppl_models.errors import InputError

T = TypeVar("T")


class Model(Protocol):
    """A `torch.nn.Module` with these two methods. It needs no base class.

    It may also have these attributes. One whose value is of another type is left alone.

    - `options`: a dict of its constructor's arguments, which a run saves as JSON.
    - `learned_options`: a tuple or list with the names of those options that come from training,
      and are no arguments. Its `follow_stored` takes them back.
    - `has_custom_parts`: True if `options` would not build this very model again.
    - `settings`: a `ModelSettings`.
    - `kl_names`: a dict with the name under which each site's KL is reported. A site that it
      names is in no family of numbered sites.
    - `kl_shares`: a dict with each site's share of a target for the KL, in place of equal shares.
    - `code_site`: the name of the latent that `embed` gives, in place of a document's first.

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


class OptionalMethods(Protocol):
    """A model may define any of these. `kept` is always the result of `keep`."""

    # Data

    @classmethod
    def options_from(cls, data: Any, /) -> dict[str, Any]:
        """The constructor's arguments that come from the data, such as a vocabulary."""

    def keep(self, data: Any, /) -> Any:
        """The documents as the model takes them, with a warning of any that are left out."""

    def filter_by_length(self, texts: Any, lengths: Any = None, /) -> Any:
        """As `keep` for a model of texts, but silently, and with the command's limits on length."""

    def token_count(self, document: Any, /) -> int:
        """With this, losses are by the token, and a likelihood gives a perplexity."""

    def sentence_count(self, document: Any, /) -> int:
        """With this, documents that need no padding together are embedded together."""

    # Training

    def epoch(self, kept: Any, size: int, seed: int, /) -> Sequence[Sequence[Any]]:
        """The documents of each batch of one epoch, in place of random groups."""

    def training_defaults(self) -> Mapping[str, Any]:
        """Settings of `fit` that suit this very model, for those that the user does not give."""

    def training_plan(self, job: Any, /) -> Any:
        """Its stages, which the `TrainingJob` makes, in place of one stage of SVI."""

    def make_weights(self, batch: Any, /) -> None:
        """Make those that only a batch can show, before `fit` looks. A guide may define it too."""

    def example_batch(self) -> Any:
        """Any batch, from which a guide can read the latents' sizes when it is built."""

    def expect_weights(self, weights: Mapping[str, Tensor], /) -> None:
        """Make room for these stored ones, before they are loaded. A guide may define it too."""

    def pyro_names(self) -> Mapping[nn.Parameter, str]:
        """The names that a Pyro optimiser's settings get. A guide may define it too."""

    def follow_stored(self, options: Mapping[str, Any], networks: Mapping[str, Path], /) -> None:
        """Take over what a stored run has beside its weights, when it is loaded into this model."""

    # Scoring

    def has_stand_in(self, batch: Any, /) -> bool:
        """Whether `stand_in` serves this batch. If so, the default estimator is "ais"."""

    def stand_in(self, batch: Any, latents: Mapping[str, Tensor], /) -> Callable[[Any], object]:
        """A Pyro model with the same latents and prior, and a likelihood that costs less.

        It should be near this model's around `latents`, which have a first dimension of draws.
        Its errors cost precision, and never bias the estimate.
        """

    def simulate(self, documents: Any, /) -> Iterable[tuple[Any, Mapping[str, Tensor]]]:
        """For each of these, a batch of one new document from the model, and its latents."""

    def scoring_groups(self, kept: Any, /) -> Sequence[Sequence[int]]:
        """The places of documents that can be scored together, in place of each one alone."""

    def more_scores(self, guide: Any, kept: Any, table: Any, seed: int, /) -> dict[str, Any]:
        """Further figures. It may also add columns to the table of documents."""

    def comparison_conditions(self, kept: Any, config: Any, /) -> dict[str, Any]:
        """What else two evaluations must share, if their scores are to compare."""

    def evaluate_otherwise(self, data: Any, config: Any, /) -> Any:
        """The result of `Run.evaluate`, for a model that is not measured by its likelihood."""

    # The rest of a `Run`

    def one_pass(self) -> Any:
        """For a guide that runs the decoder: one that does not, for `embed` and the topics."""

    def generator_for(self, guide: Any, seed: int | None, config: Any, /) -> Any:
        """An object with those that it supports of `Run`'s methods for generating."""

    def run_method(self, name: str, guide: Any, /) -> Callable[..., Any] | None:
        """Its version of a tool that only some models have, such as `Run.impute`, or else None."""


def optional_method(model: object, name: str) -> Callable[..., Any] | None:
    """The bound method of this name from `OptionalMethods`, if the model's class defines it."""
    assert hasattr(OptionalMethods, name), f"{name} is not among the optional methods"
    owner = model if isinstance(model, type) else type(model)
    found = inspect.getattr_static(owner, name, None)
    if not isinstance(found, FunctionType | classmethod | staticmethod):
        return None
    return found.__get__(None if model is owner else model, owner)


def offered(model: object, name: str, guide: object = None) -> Callable[..., Any] | None:
    """What the model's `run_method` gives for this name, if it has one."""
    run_method = optional_method(model, "run_method")
    return None if run_method is None else run_method(name, guide)


def one_pass_of(guide: Any) -> Any:
    """The guide itself, unless it runs the decoder."""
    one_pass = optional_method(guide, "one_pass")
    return guide if one_pass is None else one_pass()


def attribute_of(module: object, name: str, default: T) -> T:
    """One of those that `Model` lists, if it has the default's type."""
    found = getattr(module, name, default)
    return found if isinstance(found, type(default)) else default


def options_of(module: object) -> dict[str, Any]:
    return attribute_of(module, "options", {})


def learned_options_of(model: object) -> list[str]:
    return [
        *attribute_of(model, "learned_options", ()),
        *attribute_of(model, "learned_options", []),
    ]


def kl_names_of(model: object, sites: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = attribute_of(model, "kl_names", {})
    return {site: names.get(site, f"kl_{site}") for site in sites}


def named_sites_of(model: object) -> set[str]:
    """Those that have a name for their KL. Each stands alone, even if it ends in a number."""
    return set(attribute_of(model, "kl_names", dict[str, str]()))


def kind_of(model: object) -> str:
    """Its name in messages and in a stored run. A subclass of one of ours has its parent's."""
    return attribute_of(type(model), "kind", type(model).__name__)


def require_model(model: object) -> None:
    if isinstance(model, nn.Module) and callable(getattr(model, "collate", None)):
        return
    if isinstance(model, type):
        given = f"the class {model.__name__}"
    elif isinstance(model, nn.Module):
        given = f"a {type(model).__name__} with no collate"
    else:
        given = f"a {type(model).__name__}"
    raise InputError(
        "A model is a torch.nn.Module with the methods collate(documents) and forward(batch). "
        f"This is {given}. For the model and the guide of an SVI script, use ppl.from_pyro."
    )


def require_guide(guide: T | None) -> T:
    if guide is None:
        raise InputError(
            "This needs the model's guide. A run keeps a custom guide's weights but not its "
            "code: pass --guide FILE.py:Class, or load(path, guide=Class)."
        )
    return guide
