"""A file that is read with the flags of another, as --valid is with those of DATA."""

from collections.abc import Callable
from typing import Any, TypeVar

from ppl_models.data.sources import NoColumns

T = TypeVar("T")


def read_second_file(read: Callable[[dict[str, Any]], T], settings: dict[str, Any]) -> T:
    """--text-field names a column of the first file, so this one may be plain text."""
    try:
        return read(settings)
    except NoColumns as error:
        texts = read(settings | {"text_field": "text"})
        print(f'The column "{error.name}" does not apply to {error.path}: {error.layout}.')
        return texts
