"""A run as a folder of JSON and safetensors. docs/formats.md describes it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyro
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ppl_models.errors import InputError, first_line
from ppl_models.hardware import pick_device
from ppl_models.infer.mode import in_mode
from ppl_models.models.text_model import TextModel
from ppl_models.nets.pretrained import Described, load_description, stored_networks
from ppl_models.recipes import recipe_for, recipe_named
from ppl_models.recipes.guide_lookup import build_guide, installed_guide, installed_name
from ppl_models.runs.migration import from_format_1
from ppl_models.seeding import seeded
from ppl_models.train.best import Standing
from ppl_models.train.completed import Completed
from ppl_models.train.loop import Loop, Position, Record
from ppl_models.train.optimiser import refuse_strays
from ppl_models.train.snapshots import INDEX, commit, is_run
from ppl_models.train.weights import set_weights, under, untie, weights_of

FORMAT = 2


def joined(model: nn.Module, guide: Any) -> nn.Module:
    """One module over both. Its weights' names, model.* and guide.*, are those in the file."""
    if guide is not None and not isinstance(guide, nn.Module):
        raise InputError(
            f"To be trained by fit or saved, a guide is an nn.Module built as Guide(model). "
            f"This is a {type(guide).__name__}."
        )
    if guide is not None and set(model.parameters()) & set(guide.parameters()):
        raise InputError(
            "The guide shares parameters with the model. Have it read what it needs from the "
            "model in __init__, and not keep the model as an attribute."
        )
    return nn.ModuleDict({"model": model} if guide is None else {"model": model, "guide": guide})


@torch.no_grad()
def check_owns_parameters(model: Any, guide: Any) -> None:
    """A user's script can train a `pyro.param` that only Pyro's store holds, and no file would."""
    networks = joined(model, guide)
    if guide is not None and model.last_trained_on:
        tracing = pyro.poutine.trace(guide, param_only=True)
        with seeded(0, model.device), in_mode(guide, training=False):
            trace = tracing.get_trace(model.collate(model.last_trained_on))
        refuse_strays(
            (site["value"].unconstrained() for site in trace.nodes.values()), networks.parameters()
        )


def describe(model: Any, guide: Any) -> dict[str, Any]:
    """What it takes to build the pair again. `custom` code has to be supplied by the caller."""
    stock = type(model) is recipe_for(model).model_class and not model.has_custom_parts
    about_model = {"kind": model.kind, "custom": not stock, "options": {**model.options}}
    if isinstance(model, TextModel):
        about_model["options"]["splitter"] = model.decoder.tokenizer.splitter
    if guide is None:
        return {"model": about_model, "guide": None}
    name = installed_name(guide)
    about_guide = {
        "name": name or type(guide).__name__,
        "custom": name is None,
        "options": getattr(guide, "options", {}),
    }
    try:
        return json.loads(json.dumps({"model": about_model, "guide": about_guide}))
    except TypeError as error:
        raise InputError(f"A guide's `options` are saved as JSON. {error}.") from error


def write_run(
    folder: Path,
    model: Any,
    guide: Any,
    settings: Mapping[str, Any],
    history: list[Record],
    loop: Loop | None = None,
    completed_before: Completed | None = None,
) -> None:
    """With `loop`, a checkpoint: its chosen weights are the ones that load, and it can resume."""
    networks = joined(model, guide)
    pretrained = {part.source: part for part in networks.modules() if isinstance(part, Described)}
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
        digests = torch.tensor(sorted(model.trained_on), dtype=torch.int64, device="cpu")
        weights = weights_of(networks) if loop is None else loop.best.chosen()
        _save({**weights, "trained_on": digests}, snapshot / "weights.safetensors")
        if loop is not None:
            _save(loop.state_dict(), snapshot / "training.safetensors")
        (snapshot / "history.json").write_text(json.dumps(history))

    commit(folder, index, write)


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone


class StoredRun:
    """A run's folder, opened for reading. Nothing that it names is imported or executed."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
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
            self.history: list[Record] = json.loads((self.snapshot / "history.json").read_text())
            if self.index["format"] == 1:
                with safe_open(self.snapshot / "weights.safetensors", "pt") as weights:
                    is_trained = bool(self.history) or len(weights.get_tensor("trained_on")) > 0
                self.index = from_format_1(self.index, is_trained)
            self.kind: str = self.index["model"]["kind"]
            self.settings: dict[str, Any] = self.index["settings"]
            self.completed = Completed.from_json(self.index["completed"])
            self._networks = {
                source: self.snapshot / f"network-{number}"
                for number, source in enumerate(self.index["networks"])
            }

    def build(self, model: Any, guide: Any, device: str | torch.device) -> tuple[Any, Any]:
        """The saved pair, with its weights. `model` and `guide` are as for `load`."""
        target, about_guide = pick_device(device), self.index["guide"]
        if about_guide is None and guide is not None:
            raise InputError(f"{self.folder} was saved with no guide, so it takes none.")
        if guide is None and about_guide is not None and not about_guide["custom"]:
            guide = installed_guide(about_guide["name"])
        model = self.build_model(model)
        if guide is not None and not isinstance(guide, nn.Module):
            with stored_networks(self._networks), seeded(0, torch.device("cpu")):
                guide = build_guide(guide, model, about_guide["options"])
        self.load_weights(model, guide)
        joined(model, guide).to(target).eval()
        return model, guide

    def build_model(self, given: Any) -> Any:
        """A model that the weights will fit: `given`, or if that is None, a new one."""
        if given is not None:
            self._check_alike(given)
            self.match_tokenizer(given)
            return given
        if self.index["model"]["custom"]:
            raise InputError(
                f"{self.folder} has a model with custom parts, whose code a run does not keep. "
                "Build it as you did for training, and call load(path, model=model)."
            )
        with stored_networks(self._networks), seeded(0, torch.device("cpu")):
            return recipe_named(self.kind).model_class(**self.index["model"]["options"])

    def match_tokenizer(self, model: Any) -> None:
        """Have a model that the caller built end sentences and documents as the stored one did."""
        if not isinstance(model, TextModel) or self.kind != model.kind:
            return
        tokenizer, splitter = model.decoder.tokenizer, self.index["model"]["options"]["splitter"]
        if model.options["splitter"] not in (None, splitter):
            raise InputError(
                f"The model in {self.folder} has splitter = {splitter}, and the one given has "
                f"{model.options['splitter']}."
            )
        tokenizer.chosen_splitter = splitter
        with stored_networks(self._networks):
            _, stored = load_description(self._networks[self.index["model"]["options"]["decoder"]])
        if len(stored) == len(tokenizer.backend):
            tokenizer.take_boundaries_of(stored)

    def _check_alike(self, model: Any) -> None:
        """Weights of the right shapes do not show, for one, whether a model is conditional."""
        saved, given = self.index["model"], describe(model, None)["model"]
        saved, given = ({**about.pop("options"), **about} for about in (dict(saved), given))
        for name in ("kind", "custom", "conditional"):
            if saved.get(name) != given.get(name):
                raise InputError(
                    f"The model in {self.folder} has {name} = {saved.get(name)}, and the one "
                    f"given has {given.get(name)}."
                )

    def load_weights(self, model: Any, guide: Any) -> None:
        with self._reading():
            weights = load_file(self.snapshot / "weights.safetensors")
            trained_on = set(weights.pop("trained_on").tolist())
        networks = model if guide is None else joined(model, guide)
        weights = under("model", weights) if guide is None else weights
        untie(networks, weights)
        set_weights(networks, weights)
        model.trained_on, model.completed = trained_on, self.completed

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
