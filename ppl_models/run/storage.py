"""A run as a folder of JSON and safetensors. docs/reference/formats.md describes it."""

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import pyro
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ppl_models.data.files import PathLike
from ppl_models.errors import InputError, first_line
from ppl_models.hardware import pick_device
from ppl_models.infer.mode import evaluating, trained_on
from ppl_models.run.hub import located
from ppl_models.run.migration import migrated
from ppl_models.run.protocol import (
    DescribesNetwork,
    FollowsStoredRun,
    GivesExample,
    Model,
    kind_of,
    learned_options_of,
    options_of,
    require_model,
)
from ppl_models.run.registry import build_guide, build_model, installed_class, installed_name
from ppl_models.seeding import seeded
from ppl_models.train.best import Standing
from ppl_models.train.completed import Completed
from ppl_models.train.loop import Loop, Position
from ppl_models.train.optimizer import refuse_strays
from ppl_models.train.snapshots import INDEX, commit, is_run
from ppl_models.train.weights import joined, set_weights, under, untie, weights_of

FORMAT = 2


# The arguments of a user's constructor cannot carry this, since it knows nothing of stored runs.
_stored: ContextVar[Mapping[str, Path] | None] = ContextVar("stored networks", default=None)


@contextmanager
def stored_networks(folders: Mapping[str, Path]) -> Iterator[None]:
    """In this block these sources are built, without weights, from a run's descriptions of them."""
    token = _stored.set(folders)
    try:
        yield
    finally:
        _stored.reset(token)


def stored_folder(source: PathLike) -> Path | None:
    """While a run is being loaded, the folder that `save_description` filled for this source."""
    return (_stored.get() or {}).get(os.fspath(source))


@torch.no_grad()
def check_owns_parameters(model: Model, guide: Any) -> None:
    """A user's script can train a `pyro.param` that only Pyro's store holds, and no file would."""
    networks = joined(model, guide)
    if guide is not None and isinstance(model, GivesExample):
        with evaluating(model, guide, 0):
            trace = pyro.poutine.trace(guide, param_only=True).get_trace(model.example_batch())
        refuse_strays(
            (site["value"].unconstrained() for site in trace.nodes.values()), networks.parameters()
        )


def describe(model: Model, guide: Any) -> dict[str, Any]:
    """What it takes to build the pair again. `custom` code has to be supplied by the caller."""
    installed = installed_name("model", model)
    about: dict[str, Any] = {
        "kind": installed or kind_of(model),
        "custom": installed is None or bool(getattr(model, "has_custom_parts", False)),
        "options": options_of(model),
    }
    if installed is None:
        about |= {"class": type(model).__name__, "arguments": getattr(model, "built_with", None)}
    found: dict[str, Any] = {"model": about, "guide": None}
    if guide is not None:
        name = installed_name("guide", guide)
        found["guide"] = {
            "name": name or type(guide).__name__,
            "custom": name is None,
            "options": options_of(guide),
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
    loop: Loop | None = None,
    completed_before: Completed | None = None,
    tensors: tuple[Mapping[str, Tensor], Mapping[str, Tensor]] | None = None,
    with_digests: bool = True,
) -> None:
    """With `loop` and its `tensors`, a checkpoint, which can resume."""
    networks = joined(model, guide)
    described = (part for part in networks.modules() if hasattr(part, "save_description"))
    pretrained: dict[str, DescribesNetwork] = {part.source: part for part in cast(Any, described)}
    index = {
        "format": FORMAT,
        "versions": {name: version(name) for name in ("ppl-models", "torch", "transformers")},
        **describe(model, guide),
        "networks": list(pretrained),
        "settings": dict(settings),
        "completed": asdict(Completed.of(model)),
        "position": None if loop is None else asdict(loop.position),
    }
    if loop is not None and completed_before is not None:
        index |= {
            "standing": asdict(loop.best.standing),
            "completed_before": asdict(completed_before),
        }

    def write(snapshot: Path) -> None:
        for number, part in enumerate(pretrained.values()):
            part.save_description(snapshot / f"network-{number}")
        seen = sorted(trained_on(model)) if with_digests else []
        digests = torch.tensor(seen, dtype=torch.int64, device="cpu")
        weights, state = tensors or (weights_of(networks), None)
        _save({**weights, "trained_on": digests}, snapshot / "weights.safetensors")
        if state is not None:
            _save(state, snapshot / "training.safetensors")
        (snapshot / "history.json").write_text(json.dumps(history))

    commit(folder, index, write)


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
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
            self.index = json.loads((self.folder / INDEX).read_text())
            if self.index["format"] > FORMAT:
                raise InputError(f"{folder} was written by a newer ppl-models. Upgrade to load it.")
            self.snapshot = self.folder / Path(self.index["snapshot"]).name
            self.history: list[dict[str, Any]] = json.loads(
                (self.snapshot / "history.json").read_text()
            )
            with safe_open(self.snapshot / "weights.safetensors", "pt") as weights:
                self.index = migrated(self.index, weights, bool(self.history))
            self.kind: str = self.index["model"]["kind"]
            self.settings: dict[str, Any] = self.index["settings"]
            self.completed = Completed.from_json(self.index["completed"])
            self.networks = {
                source: self.snapshot / f"network-{number}"
                for number, source in enumerate(self.index["networks"])
            }

    def build(self, model: Model, guide: Any, device: str | torch.device) -> tuple[Any, Any]:
        """The saved pair, with its weights. `model` and `guide` are as for `load`."""
        target, about_guide = pick_device(device), self.index["guide"]
        if about_guide is None and guide is not None:
            raise InputError(f"{self.folder} was saved with no guide, so it takes none.")
        if guide is None and about_guide is not None and not about_guide["custom"]:
            guide = installed_class("guide", about_guide["name"])
        model = self.build_model(model)
        if guide is not None and not isinstance(guide, nn.Module):
            with stored_networks(self.networks), seeded(0, torch.device("cpu")):
                guide = build_guide(guide, model, about_guide["options"])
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
            with stored_networks(self.networks), seeded(0, torch.device("cpu")):
                model = build_model(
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
        if (
            isinstance(model, FollowsStoredRun)
            and self.kind == describe(model, None)["model"]["kind"]
        ):
            model.follow_stored(self.index["model"]["options"], self.networks)

    def _check_alike(self, model: Model) -> None:
        """Weights of the right shapes do not show, for one, whether a model is conditional."""
        saved, given = self.index["model"], describe(model, None)["model"]
        saved, given = ({**about.pop("options"), **about} for about in (dict(saved), given))
        for name in ("kind", "custom", "conditional", *{"class"} & saved.keys()):
            if saved.get(name) != given.get(name):
                raise InputError(
                    f"The model in {self.folder} has {name} = {saved.get(name)}, and the one "
                    f"given has {given.get(name)}."
                )

    def load_weights(self, model: Any, guide: Any) -> None:
        with self._reading():
            weights = load_file(self.snapshot / "weights.safetensors")
            digests = set(weights.pop("trained_on").tolist())
        networks = model if guide is None else joined(model, guide)
        weights = under("model", weights) if guide is None else weights
        untie(networks, weights)
        set_weights(networks, weights)
        model.trained_on, model.completed = digests, self.completed

    def guide_weights(self) -> dict[str, Tensor]:
        with self._reading():
            return under("guide", load_file(self.snapshot / "weights.safetensors"))

    def resume(self, loop: Loop) -> None:
        with self._reading():
            state = load_file(self.snapshot / "training.safetensors")
            position, standing = (
                Position(**self.index["position"]),
                Standing(**self.index["standing"]),
            )
        # Copies, since the file is mapped into memory and the next checkpoint deletes it.
        copies = {name: each.clone() for name, each in state.items()}
        loop.resume(position, standing, self.history, copies)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            KeyError,
            TypeError,
            UnicodeError,
            json.JSONDecodeError,
            SafetensorError,
        ) as error:
            raise InputError(f"The run in {self.folder} is damaged: {first_line(error)}") from error
