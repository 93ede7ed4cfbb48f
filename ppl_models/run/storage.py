"""A run as a folder of JSON and safetensors. docs/reference/formats.md describes it."""

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pyro
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ppl_models.data.document import Document
from ppl_models.data.files import PathLike
from ppl_models.data.seen import trained_on
from ppl_models.errors import InputError, first_line
from ppl_models.hardware import pick_device
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.protocol import (
    Model,
    attribute_of,
    kind_of,
    learned_options_of,
    optional_method,
    options_of,
    require_model,
)
from ppl_models.run.hub import located
from ppl_models.run.hub_weights import Split, fetched, listed_beside, split
from ppl_models.run.limits import SizeLimit, TooLarge
from ppl_models.run.migration import migrated
from ppl_models.run.registry import Role, build, built_with, installed_class, installed_name
from ppl_models.run.schema import Described, History, Index, Records, Versioned, validated
from ppl_models.seeding import seeded
from ppl_models.train.loop import Loop
from ppl_models.train.snapshots import INDEX, commit, is_run
from ppl_models.train.state import TrainingState
from ppl_models.train.weights import (
    joined,
    refuse_strays,
    require_shapes,
    set_weights,
    under,
    untie,
    weights_of,
)

FORMAT = 3
_HISTORY, _WEIGHTS, _TRAINING = "history.json", "weights.safetensors", "training.safetensors"


class Checkpoint(NamedTuple):
    state: TrainingState
    weights: Mapping[str, Tensor]  # those that load
    others: Mapping[str, Tensor]  # the optimiser's state, and any weights that resuming needs


class DescribedNetwork(nn.Module):
    """A part that is built from files. While a run loads, `stored_folder(source)` has them."""

    source: str

    def save_description(self, folder: Path) -> None:
        """Write what it takes to build the network again, such as its configuration."""
        raise NotImplementedError


# The arguments of a user's constructor cannot carry this, since it knows nothing of stored runs.
_stored: ContextVar[tuple[Mapping[str, Path], bool]] = ContextVar("networks", default=({}, False))


@contextmanager
def stored_networks(folders: Mapping[str, Path], only: bool = False) -> Iterator[None]:
    """In this block these sources are built, without weights, from a run's descriptions of them.

    With `only`, any other source is an error, so that a run's options cannot start a download.
    """
    token = _stored.set((folders, only or _stored.get()[1]))
    try:
        yield
    finally:
        _stored.reset(token)


def stored_folder(source: PathLike) -> Path | None:
    """While a run is being loaded, the folder that `save_description` filled for this source."""
    folders, only = _stored.get()
    if only and os.fspath(source) not in folders:
        raise InputError(f'It names the network "{source}", which is not among its networks.')
    return folders.get(os.fspath(source))


def stored_sources() -> list[str]:
    """The sources of the networks of the run that is being loaded, in order. Otherwise none."""
    return list(_stored.get()[0])


@torch.no_grad()
def check_owns_parameters(model: Model, guide: Any) -> None:
    """A user's script can train a `pyro.param` that only Pyro's store holds, and no file would."""
    networks = joined(model, guide)
    if guide is not None and optional_method(model, "filter_by_length"):  # so any text is a batch
        with evaluating(model, guide, 0):
            batch = collated(model, [Document("A text.", "A title")], device_of(model, guide))
            trace = pyro.poutine.trace(guide, param_only=True).get_trace(batch)
        refuse_strays(
            (site["value"].unconstrained() for site in trace.nodes.values()), networks.parameters()
        )


def describe(model: Model, guide: Any) -> dict[str, Any]:
    """What it takes to build the pair again. `custom` code has to be supplied by the caller."""
    installed = installed_name("model", model)
    about: dict[str, Any] = {
        "kind": installed or kind_of(model),
        "custom": installed is None or attribute_of(model, "has_custom_parts", False),
        "options": options_of(model),
    }
    if installed is None:
        about |= {"class": type(model).__name__, "arguments": built_with(model)}
    found: dict[str, Any] = {"model": about, "guide": None}
    if guide is not None:
        name = installed_name("guide", guide)
        found["guide"] = {
            "name": name or type(guide).__name__,
            "custom": name is None,
            "options": (built_with(guide) or {}) | options_of(guide),
        }
    try:
        return json.loads(json.dumps(found))
    except TypeError as error:
        raise InputError(
            f"The `options` of a model and a guide are saved as JSON. {error}."
        ) from error


def write_run(
    folder: Path,
    model: Model,
    guide: Any,
    settings: Mapping[str, Any],
    history: list[dict[str, Any]],
    checkpoint: Checkpoint | None = None,
    with_digests: bool = True,
    self_contained: bool = False,
) -> None:
    """With a `checkpoint`, the run can resume. If `self_contained`, it copies the Hub's weights."""
    networks = joined(model, guide)
    parts = {name: e for name, e in networks.named_modules() if isinstance(e, DescribedNetwork)}
    pretrained = {part.source: part for part in parts.values()}
    sources = {} if self_contained else {name: part.source for name, part in parts.items()}
    index = {
        "format": FORMAT,
        "versions": {name: version(name) for name in ("ppl-models", "torch", "transformers")},
        **describe(model, guide),
        "networks": list(pretrained),
        "settings": dict(settings),
        "state": None if checkpoint is None else asdict(checkpoint.state),
    }
    weights = weights_of(networks) if checkpoint is None else checkpoint.weights
    if is_run(folder):
        for name, _ in networks.named_parameters():
            if name in weights and weights[name].isnan().any():
                raise FloatingPointError(
                    f"The weight {name} holds NaN, so it may not replace the run in {folder}."
                )

    def write(snapshot: Path) -> None:
        for number, part in enumerate(pretrained.values()):
            part.save_description(snapshot / f"network-{number}")
        seen = sorted(trained_on(model)) if with_digests else []
        digests = torch.tensor(seen, dtype=torch.int64, device="cpu")
        _save(split({**weights, "trained_on": digests}, sources), snapshot / _WEIGHTS)
        if checkpoint is not None:
            _save(split(checkpoint.others, sources), snapshot / _TRAINING)
        (snapshot / _HISTORY).write_text(json.dumps(history), encoding="utf-8")

    commit(folder, index, write)


def _save(tensors: Split, path: Path) -> None:
    tensors.save_list(path)
    save_file({name: tensor.contiguous() for name, tensor in tensors.own.items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone


def _taken_by(model_class: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """A subclass may fix some of its parent's options, and then takes no argument for them."""
    parameters = inspect.signature(model_class).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    taken = (name for name in options if takes_any or name in parameters)
    return {name: options[name] for name in taken if name not in learned_options_of(model_class)}


class StoredRun:
    """A run's folder, opened for reading. Nothing that it names is imported or executed."""

    def __init__(self, folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self.folder = located(folder, revision)
        if not is_run(self.folder):
            cause = f"it has no {INDEX}" if self.folder.exists() else "it does not exist"
            if (self.folder / INDEX).exists():
                cause = f"its {INDEX} is not one that ppl-models wrote"
            raise InputError(f"{folder} is not a run: {cause}.")
        with self._reading():
            index = _read_json(self.folder / INDEX)
            if validated(Versioned, index, INDEX).format > FORMAT:
                raise InputError(f"{folder} was written by a newer ppl-models. Upgrade to load it.")
            self.snapshot = self.folder / validated(Described, index, INDEX).snapshot
            self.history: list[dict[str, Any]] = _read_json(self.snapshot / _HISTORY)
            with safe_open(self.snapshot / _WEIGHTS, "pt") as weights:
                names = set(weights.keys()) - {"trained_on"}
                self._own_shapes = {name: weights.get_slice(name).get_shape() for name in names}
                self.index = migrated(index, weights, self.history)
            self.state = validated(Index, self.index, INDEX).state
            validated(Records if self.state is None else History, self.history, _HISTORY)
        self.kind: str = self.index["model"]["kind"]
        self.settings: dict[str, Any] = self.index["settings"]
        self.networks = {
            source: self.snapshot / f"network-{number}"
            for number, source in enumerate(self.index["networks"])
        }

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Those of all its weights. They come from files of weights, and never from its JSON."""
        named = self._left_out_of(_WEIGHTS, rounded=False)
        return {name: list(each.shape) for name, each in named.items()} | self._own_shapes

    def _left_out_of(self, file: str, rounded: bool = True) -> dict[str, Tensor]:
        """Only on demand, so that reading the index starts no download."""
        with self._reading(), self._fitting():
            return fetched(listed_beside(self.snapshot / file), rounded)

    def _tensors(self, file: str) -> dict[str, Tensor]:
        with self._reading():
            return self._left_out_of(file) | load_file(self.snapshot / file)

    def build(self, model: Model, guide: Any, device: str | torch.device) -> tuple[Any, Any]:
        """The saved pair, with its weights. `model` and `guide` are as for `load`."""
        target, about_guide = pick_device(device), self.index["guide"]
        if about_guide is None and guide is not None:
            raise InputError(f"{self.folder} was saved with no guide, so it takes none.")
        if guide is None and about_guide is not None and not about_guide["custom"]:
            guide = installed_class("guide", about_guide["name"])
        is_described = model is None and not (about_guide and about_guide["custom"])
        model = self.build_model(model)
        if guide is not None and not isinstance(guide, nn.Module):
            self._check_sizes(model)  # the guide takes its own from them
            with self.building("guide", only_stored=is_described), seeded(0, torch.device("cpu")):
                guide = build(guide, about_guide["options"], model)
        self.load_weights(model, guide)
        joined(model, guide).to(target).eval()
        return model, guide

    def build_model(self, given: Any) -> Any:
        """A model that the weights will fit: `given`, or a new one of its class or the stored."""
        about = self.index["model"]
        if given is None and about["custom"]:
            raise InputError(
                f"{self.folder} has a custom model, whose code a run does not keep. Build it as "
                "you did for training, and call load(path, model=model). To the command, pass "
                f"--model FILE.py:{about.get('class', 'Class')}."
            )
        if given is None or isinstance(given, type):
            model_class = given or installed_class("model", self.kind)
            arguments = about.get("arguments")
            with self.building("model", only_stored=given is None), seeded(0, torch.device("cpu")):
                model = build(
                    model_class,
                    _taken_by(model_class, about["options"]) if arguments is None else arguments,
                )
            if given is None and about["options"].keys().isdisjoint(learned_options_of(model)):
                return model
            given = model
        require_model(given)
        self._check_alike(given)
        self.pass_on(given)
        return given

    def pass_on(self, model: Model) -> None:
        """Give a model that the caller built what this run has beside its weights."""
        follow_stored = optional_method(model, "follow_stored")
        if follow_stored and self.kind == describe(model, None)["model"]["kind"]:
            with self.building("model"):
                follow_stored(self.index["model"]["options"], self.networks)

    @contextmanager
    def building(self, role: Role, only_stored: bool = False) -> Iterator[None]:
        """The block in which stored options may be used. They cannot outgrow the stored weights.

        Args:
            only_stored: Refuse a pretrained network of which the run has no description.
        """
        problem = f"Cannot build the {role} that {self.folder / INDEX} describes."
        # A tensor of the Hub's counts once, however many names the run gives it.
        named = set(self._left_out_of(_WEIGHTS, rounded=False).values())
        limit = SizeLimit([*self._own_shapes.values(), *(each.shape for each in named)])
        try:
            with stored_networks(self.networks, only_stored), limit:
                yield
        except TooLarge as error:
            raise InputError(
                f"{problem} {error}{self._suspect(role)} Restore the file, or get the run again."
            ) from None
        except InputError as error:
            raise InputError(f"{problem} {error}") from error
        except Exception as error:  # an option of the wrong type can cause any
            raise InputError(f"{problem} {type(error).__name__}: {first_line(error)}") from error

    def _check_sizes(self, model: Model) -> None:
        """Tied weights may yet be untied, so only those that both sides name are compared."""
        built = weights_of(joined(model, None))
        shared = built.keys() & self.shapes.keys()
        with self._fitting():
            require_shapes({k: self.shapes[k] for k in shared}, {k: built[k] for k in shared})

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"Cannot load {self.folder}. {error}") from None

    def _suspect(self, role: Role) -> str:
        """A sentence on the largest option, of those that are no stored weight's size."""
        about, sizes = self.index[role], {size for each in self.shapes.values() for size in each}
        options = about.get("arguments") or about["options"]
        unlike = {k: size for k, size in options.items() if type(size) is int and size not in sizes}
        if not unlike:
            return ""
        name = max(unlike, key=unlike.__getitem__)
        return f" Its largest number that is no weight's size is {name} = {unlike[name]:,}."

    def _check_alike(self, model: Model) -> None:
        """Weights of the right shapes do not show that it is the same model."""
        saved, given = self.index["model"], describe(model, None)["model"]
        for name in ("custom", "class") if "class" in saved else ("kind", "custom"):
            if saved.get(name) != given.get(name):
                raise InputError(
                    f"The model in {self.folder} has {name} = {saved.get(name)}, and the one "
                    f"given has {given.get(name)}."
                )

    def load_weights(self, model: Any, guide: Any) -> None:
        with self._reading():
            weights = self._tensors(_WEIGHTS)
            digests = set(weights.pop("trained_on").tolist())
        for role, module in (("model", model), ("guide", guide)):
            if expect_weights := optional_method(module, "expect_weights"):
                with self._fitting():
                    expect_weights(under(role, weights))
        networks = model if guide is None else joined(model, guide)
        weights = under("model", weights) if guide is None else weights
        untie(networks, weights)
        with self._fitting():
            set_weights(networks, weights)
        trained_on(model).clear()
        trained_on(model).update(digests)

    def guide_weights(self) -> dict[str, Tensor]:
        return under("guide", self._tensors(_WEIGHTS))

    def resume(self, loop: Loop) -> None:
        with self._reading():
            tensors = self._tensors(_TRAINING)
            if self.state is None or self.state.stage >= len(loop.stages):
                raise ValueError(f"the state in its {INDEX} is in no stage of this training.")
            # Copies, since the file is mapped into memory and the next checkpoint deletes it.
            loop.resume(self.state, self.history, {k: each.clone() for k, each in tensors.items()})

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"The run in {self.folder} is damaged: it lacks {error}.") from error
        except (OSError, TypeError, ValueError, SafetensorError) as error:
            raise InputError(f"The run in {self.folder} is damaged: {first_line(error)}") from error


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"))  # an editor may have added a mark
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {file.name} is not JSON ({first_line(error)}).") from error
