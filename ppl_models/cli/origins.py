"""The pair that `train` starts with: a new one, or that of a run, with --resume or --from."""

from collections.abc import Iterator, Mapping
from typing import Any

from ppl_models.errors import InputError
from ppl_models.guides import EncoderGuide
from ppl_models.protocol import Model, optional_method, require_model
from ppl_models.run.config import settings_of
from ppl_models.run.registry import build, find_class
from ppl_models.run.resuming import changed
from ppl_models.run.storage import StoredRun, stored_networks
from ppl_models.text.config import EncoderConfig
from ppl_models.train.weights import copy_matching_parts


def build_pair(model_class: Any, settings: Mapping[str, Any], data: Any) -> tuple[Any, Any]:
    """Only the settings that were given are passed, since a subclass may have other defaults."""
    options_from = optional_method(model_class, "options_from")
    arguments = options_from(data) if options_from else {}
    arguments |= settings_of(model_class).model.pick(settings).model_dump(include=set(settings))
    model = build(model_class, arguments | (settings.get("model_options") or {}))
    require_model(model)
    return model, _new_guide(model, settings)


def _new_guide(model: Model, settings: Mapping[str, Any]) -> Any:
    groups = settings_of(model)
    if not (choice := settings.get("guide") or groups.default_guide):
        return None
    options = groups.guide.pick(settings).model_dump(include=set(settings))
    return build(
        find_class("guide", choice), options | (settings.get("guide_options") or {}), model
    )


def reopen(stored: StoredRun, choice: str, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The stored pair, unless the flags describe another."""
    about_guide = stored.index["guide"] or {"options": {}}
    asked = _describing_the_pair(choice, settings) | (settings.get("guide_options") or {})
    if difference := next(_differences(stored, choice, asked, about_guide["options"]), None):
        raise changed(stored, *difference)
    guide = find_class("guide", settings["guide"]) if "guide" in settings else None
    return stored.build(_own_class(choice), guide, "cpu")


def _describing_the_pair(choice: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without those of training, such as `steps`, which a guide's option may be named like."""
    training = settings_of(find_class("model", choice)).training.model_fields
    return {name: value for name, value in settings.items() if name not in training}


def start_from(origin: StoredRun, choice: str, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The stored model, and a guide that starts from what it has in common with the stored one."""
    changes, settings = {}, _describing_the_pair(choice, settings)
    for name, before, now in _differences(origin, choice, settings, {}):
        if name not in settings_of(find_class("model", choice)).changeable:
            raise InputError(
                f"--from keeps the model of {origin.folder}, whose {name} is {before}, not {now}."
            )
        changes[name] = now
    about = origin.index["guide"]
    if about is not None and about["custom"] and "guide" not in settings:
        raise InputError(
            f"{origin.folder} has the custom guide {about['name']}, whose code a run does not "
            f"keep. Pass --guide FILE.py:{about['name']}, or another guide."
        )
    model = origin.build_model(_own_class(choice))
    origin.load_weights(model, None)
    if changes:
        model = model.with_options(**changes)
    defaults = {} if about is None else _guide_defaults(about, settings)
    # The same guide gets all of its weights from the run, so its encoder need not be at hand.
    is_same = about is not None and defaults["guide"].rpartition(":")[2] == about["name"]
    is_same = is_same and not settings.keys() & {*EncoderConfig.model_fields, "guide_options"}
    with stored_networks(origin.networks if is_same else {}):
        guide = _new_guide(model, {**settings, **defaults})
    if guide is not None:
        copied = copy_matching_parts(origin.guide_weights(), guide)
        print(f"From the guide of {origin.folder}: {', '.join(copied) or 'nothing fits'}.")
    return model, guide


def _own_class(choice: str) -> Any:
    return find_class("model", choice) if ":" in choice else None


def _guide_defaults(about: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same guide keeps its options. An EncoderGuide keeps the encoder's, to start from it."""
    choice = settings.get("guide", about["name"])
    if choice.rpartition(":")[2] == about["name"]:
        kept = about["options"]
    elif "encoder" in settings or EncoderGuide not in getattr(
        find_class("guide", choice), "__mro__", ()
    ):
        kept = {}
    else:
        kept = {
            name: value
            for name, value in about["options"].items()
            if name in EncoderConfig.model_fields
        }
    own = {name: value for name, value in kept.items() if name not in settings}
    return {"guide": choice, "guide_options": own | (settings.get("guide_options") or {})}


def _differences(
    stored: StoredRun, choice: str, settings: Mapping[str, Any], guide: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    about, fields = (
        stored.index["model"],
        settings_of(find_class("model", choice)).model.model_fields,
    )
    # A run from before an option existed has its default.
    before = {name: field.default for name, field in fields.items()}
    before |= {**about["options"], **(about.get("arguments") or {}), **guide}
    before["model"] = about.get("class", stored.kind)
    asked = {
        "model": choice.rpartition(":")[2],
        **settings,
        **(settings.get("model_options") or {}),
    }
    for name, value in asked.items():
        if before.get(name, value) != value:
            yield name, before[name], value
