"""The pair that `train` takes from a saved run: with --resume, or with --from."""

from collections.abc import Iterator, Mapping
from typing import Any

from ppl_models.errors import InputError
from ppl_models.guides import EncoderGuide
from ppl_models.models.options import EncoderOptions
from ppl_models.recipes import recipe_named
from ppl_models.recipes.guide_lookup import find_guide
from ppl_models.recipes.recipe import Recipe
from ppl_models.runs.fitting import changed
from ppl_models.runs.store import StoredRun
from ppl_models.train.weights import copy_matching_parts


def reopen(stored: StoredRun, kind: str, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """The stored pair, unless the flags describe another."""
    about_guide = stored.index["guide"] or {"options": {}}
    asked = {**settings, **(settings.get("guide_options") or {})}
    for name, before, now in _differences(stored, kind, asked, about_guide["options"]):
        raise changed(stored, name, before, now)
    return stored.build(None, find_guide(settings["guide"]) if "guide" in settings else None, "cpu")


def start_from(
    origin: StoredRun, kind: str, recipe: Recipe, settings: Mapping[str, Any]
) -> tuple[Any, Any]:
    """The stored model, and a guide that starts from what it has in common with the stored one."""
    changes = {}
    for name, before, now in _differences(origin, kind, settings, {}):
        if name in recipe.changeable:
            changes[name] = now
            continue
        raise InputError(
            f"--from keeps the model of {origin.folder}, whose {name} is {before}, not {now}."
        )
    about = origin.index["guide"]
    if about is not None and about["custom"] and "guide" not in settings:
        raise InputError(
            f"{origin.folder} has the custom guide {about['name']}, whose code a run does not "
            f"keep. Pass --guide FILE.py:{about['name']}, or another guide."
        )
    model = origin.build_model(None)
    origin.load_weights(model, None)
    if changes:
        model = recipe.changed(model, changes)
    defaults = {} if about is None else _guide_defaults(about, settings)
    guide = recipe.new_guide(model, {**settings, **defaults})
    if guide is not None:
        copied = copy_matching_parts(origin.guide_weights(), guide)
        print(f"From the guide of {origin.folder}: {', '.join(copied) or 'nothing fits'}.")
    return model, guide


def _guide_defaults(about: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same guide keeps its options. An EncoderGuide keeps the encoder's, to start from it."""
    choice = settings.get("guide", about["name"])
    if choice.rpartition(":")[2] == about["name"]:
        kept = about["options"]
    elif "encoder" in settings or EncoderGuide not in getattr(find_guide(choice), "__mro__", ()):
        kept = {}
    else:
        kept = {
            name: value
            for name, value in about["options"].items()
            if name in EncoderOptions.model_fields
        }
    own = {name: value for name, value in kept.items() if name not in settings}
    return {"guide": choice, "guide_options": own | (settings.get("guide_options") or {})}


def _differences(
    stored: StoredRun, kind: str, settings: Mapping[str, Any], guide: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    # A run from before an option existed has its default.
    own = recipe_named(stored.kind).groups[:1]
    defaults = {name: about.default for each in own for name, about in each.model_fields.items()}
    before = {"model": stored.kind, **defaults, **stored.index["model"]["options"], **guide}
    for name, value in {"model": kind, **settings}.items():
        if before.get(name, value) != value:
            yield name, before[name], value
