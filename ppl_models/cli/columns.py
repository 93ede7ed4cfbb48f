"""Columns that a command chooses for a file, though nobody asked for them in that file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppl_models.data.prepared import is_prepared
from ppl_models.data.sources import NoColumns

T = TypeVar("T")


def defaults_for(path: str, remembered: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings for reading. A prepared corpus has already chosen its columns."""
    chosen = ("text_field", "title_field") if is_prepared(Path(path).expanduser()) else ()
    return {name: value for name, value in remembered.items() if name not in chosen}


def read_second_file(read: Callable[[dict[str, Any]], T], settings: dict[str, Any]) -> T:
    """--text-field names a column of the first file, so one such as --valid may be plain text."""
    try:
        return read(settings)
    except NoColumns as error:
        texts = read(settings | {"text_field": "text"})
        print(f'The column "{error.name}" does not apply to {error.path}: {error.layout}.')
        return texts
