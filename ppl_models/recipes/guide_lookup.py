"""Find a guide's class by its installed name, or in a user's file."""

import inspect
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from ppl_models.errors import InputError

_GROUP = "ppl_models.guides"


def find_guide(choice: str) -> Any:
    """`choice` is what the user passed, so a FILE.py:Class is run."""
    file, _, name = choice.rpartition(":")
    if not file.endswith(".py"):
        return installed_guide(choice)
    file = str(Path(file).expanduser())
    spec = spec_from_file_location(f"ppl_models_user_guide_{Path(file).stem}", file)
    if spec is None or spec.loader is None or not Path(file).is_file():
        raise InputError(f"The guide's file {file} does not exist.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, folder := str(Path(file).resolve().parent))  # as for a script
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(folder)
    if not hasattr(module, name):
        raise InputError(f'{file} defines no "{name}".')
    return getattr(module, name)


def build_guide(guide_class: Any, model: Any, options: Mapping[str, Any]) -> Any:
    """The guide keeps these `options` beside any of its own, so that a run saves them."""
    try:
        inspect.signature(guide_class).bind(model, **options)
    except TypeError as error:
        name = getattr(guide_class, "__name__", "The guide")
        raise InputError(
            f"{name} cannot be built from a model and {dict(options)}: {error}."
        ) from None
    guide = guide_class(model, **options)
    if options:
        guide.options = {**options, **getattr(guide, "options", {})}
    return guide


def installed_guide(name: str) -> Any:
    installed = entry_points(group=_GROUP)
    if name not in installed.names:
        names = ", ".join(sorted(installed.names))
        raise InputError(f'There is no guide "{name}". Use FILE.py:Class, or one of: {names}.')
    return installed[name].load()


def installed_name(guide: object) -> str | None:
    """The name that `guide`'s own class is installed under, if any."""
    for entry in entry_points(group=_GROUP):
        if getattr(sys.modules.get(entry.module), entry.attr, None) is type(guide):
            return entry.name
    return None
