"""Open a data file, and read no more of one record than the limit."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ppl_models.data.config import ReadConfig
from ppl_models.errors import InputError, first_line

MOST_CHARACTERS = 10_000_000  # in a record. A long novel has 3 million


class Record(NamedTuple):
    place: str  # for messages, such as "reviews.csv, line 7"
    cells: dict[str, Any]
    reason_to_skip: str | None = None


class MissingColumn(InputError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class NoColumns(MissingColumn):
    """The text's column was named for a source that has only texts."""

    def __init__(self, path: Path, name: str, layout: str, advice: str = "") -> None:
        message = f'{path} has no column "{name}": {layout}. To read those, leave out --text-field.'
        super().__init__(f"{message} {advice}".strip(), name)
        self.path, self.layout = path, layout


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def too_large(place: object) -> InputError:
    return InputError(f"{place} is over the limit of {MOST_CHARACTERS:,} characters for a record.")


@contextmanager
def opened(path: Path, fault: type[Exception] = OSError) -> Iterator[Any]:
    """Its bytes. `fault` is what a format's library raises for a damaged file."""
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield file
    except InputError:
        raise
    except (OSError, EOFError, zlib.error, fault) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


@contextmanager
def opened_as_text(path: Path, reading: ReadConfig) -> Iterator[IO[str]]:
    with opened(path) as file:
        # UTF-8, 16 or 32, which the first bytes of any text tell apart.
        encoding = reading.encoding or json.detect_encoding(file.peek(4)[:4])
        try:
            with io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding) as text:
                yield text
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {encoding} text. Name its encoding, such as --encoding cp1252."
            ) from error


def lines(path: Path, reading: ReadConfig) -> Iterator[str]:
    with opened_as_text(path, reading) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
            if len(line) > MOST_CHARACTERS:
                raise too_large(f"{path}, line {number}")
            if "\0" in line:
                raise InputError(
                    f"{path}, line {number} holds NUL characters. If it is text, name its "
                    "encoding, such as --encoding utf-16-le."
                )
            yield line
