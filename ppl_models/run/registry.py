"""Find a model's or a guide's class by its installed name or in a user's file, and build it."""

import inspect
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from ppl_models.errors import InputError

Role = Literal["model", "guide"]

_arguments: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()


def installed_names(role: Role) -> list[str]:
    """Those of the entry-point group `ppl_models.models` or `ppl_models.guides`."""
    return sorted(entry_points(group=f"ppl_models.{role}s").names)


def installed_class(role: Role, name: str) -> Any:
    if found := entry_points(group=f"ppl_models.{role}s", name=name):
        return found[name].load()
    names = ", ".join(installed_names(role))
    raise InputError(f'There is no {role} "{name}". Use FILE.py:Class, or one of: {names}.')


def installed_name(role: Role, instance: object) -> str | None:
    """The name that its own class is installed under, if any."""
    for entry in entry_points(group=f"ppl_models.{role}s"):
        if getattr(sys.modules.get(entry.module), entry.attr, None) is type(instance):
            return entry.name
    return None


def find_class(role: Role, choice: str) -> Any:
    """`choice` is what the user passed, so a FILE.py:Class is run."""
    given, _, name = choice.rpartition(":")
    if not given.endswith(".py"):
        return installed_class(role, choice)
    if not (file := Path(given).expanduser().resolve()).is_file():
        raise InputError(f"The {role}'s file {given} does not exist.")
    # A model and its guide often share a file, which then runs once unless it has changed.
    key = f"ppl_models_user_{file.stem}_{hash((file, file.read_bytes())) % 2**32}"
    if key not in sys.modules:
        spec: Any = spec_from_file_location(key, file)
        module = sys.modules[key] = module_from_spec(spec)
        sys.path.insert(0, folder := str(file.parent))  # as for a script
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[key]
            raise
        finally:
            sys.path.remove(folder)
    if not hasattr(sys.modules[key], name):
        raise InputError(f'{given} defines no "{name}".')
    return getattr(sys.modules[key], name)


def build(a_class: Any, arguments: Mapping[str, Any], *model: object) -> Any:
    """A model, or with `model` its guide. `built_with` then knows the arguments."""
    try:
        inspect.signature(a_class).bind(*model, **arguments)
    except TypeError as error:
        name, given = getattr(a_class, "__name__", "It"), f"{dict(arguments)}"[:200]
        source = f"a model and {given}" if model else given
        raise InputError(f"{name} cannot be built from {source}: {error}.") from None
    made = a_class(*model, **arguments)
    _arguments[made] = dict(arguments)
    return made


def built_with(module: object) -> dict[str, Any] | None:
    """The arguments that `build` gave it, which a run saves. None if its user built it."""
    return _arguments.get(module)
