"""Records from JSON Lines, and from one JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ppl_models.data.config import ReadConfig
from ppl_models.data.sources import (
    MOST_CHARACTERS,
    NoColumns,
    Record,
    lines,
    opened_as_text,
    too_large,
)
from ppl_models.errors import InputError, first_line

MOST_DEPTH = 100
_SPACE = re.compile(r"[ \t\n]*")


def json_lines(path: Path, reading: ReadConfig) -> Iterator[Record]:
    for number, line in enumerate(lines(path, reading), start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                value = json.loads(line)
            except RecursionError:
                raise _too_deep(place) from None
            except ValueError as error:
                raise InputError(
                    f"{place} is not JSON ({_reason(error)}). JSON Lines has one whole object on "
                    "each line, and a .json file may instead be one array."
                ) from error
            yield _record(place, value)


def json_file(path: Path, reading: ReadConfig) -> Iterator[Record]:
    """An array, or JSON Lines, which Yelp's files call .json too."""
    with opened_as_text(path, reading) as file:
        if (window := _Window(file)).takes("["):
            yield from _array(path, window, reading)
            return
    yield from json_lines(path, reading)


class _Window:
    """A place in a text, with at least a record's limit of what follows."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1
        self.move(0)

    def move(self, to: int) -> None:
        """And on past any white space."""
        while True:
            self.line += self.text.count("\n", self.at, to)
            self.at = to
            if len(self.text) - to <= MOST_CHARACTERS and (more := self.file.read(MOST_CHARACTERS)):
                self.text, self.at = self.text[to:] + more, 0
            to = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if to == self.at:
                return

    def takes(self, mark: str) -> bool:
        if found := self.text.startswith(mark, self.at):
            self.move(self.at + 1)
        return found


def _array(path: Path, window: _Window, reading: ReadConfig) -> Iterator[Record]:
    decoder, ended = json.JSONDecoder(), window.takes("]")
    while not ended:
        place, limit = f"{path}, line {window.line}", window.at + MOST_CHARACTERS
        try:
            value, end = decoder.raw_decode(window.text, window.at)
        except RecursionError:
            raise _too_deep(place) from None
        except ValueError as error:
            at = getattr(error, "pos", window.at)
            if len(window.text) >= limit and (at >= limit or "Unterminated" in str(error)):
                raise too_large(place) from None
            line = window.line + window.text.count("\n", window.at, at)
            raise InputError(f"{path}, line {line} is not JSON ({_reason(error)}).") from error
        if end > limit:
            raise too_large(place)
        if isinstance(value, str) and reading.names_a_column:
            raise NoColumns(path, reading.text_field, "each string of its array is one text")
        yield _record(place, {reading.text_field: value} if isinstance(value, str) else value)
        window.move(end)
        if not (ended := window.takes("]")) and not window.takes(","):
            raise InputError(f'{path}, line {window.line} is not JSON (Expecting "," or "]").')
    if window.at < len(window.text):
        raise InputError(f"{path}, line {window.line} goes on after the end of the array.")


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InputError(f'{place} is not an object such as {{"text": "..."}}.')
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [x for each in inner for x in each if isinstance(x, dict | list)]):
            return Record(place, value)
    raise _too_deep(place)


def _too_deep(place: str) -> InputError:
    return InputError(f"{place} is nested over the limit of {MOST_DEPTH} levels.")


def _reason(error: ValueError) -> str:
    return getattr(error, "msg", first_line(error))
