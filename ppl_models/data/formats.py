"""Each file format, read into records."""

import csv
import gzip
import json
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet

from ppl_models.data.options import Reading
from ppl_models.errors import InputError, first_line


class Record(NamedTuple):
    place: str  # for messages, such as "reviews.csv, line 7"
    cells: dict[str, Any]


def read_records(path: Path, reading: Reading) -> Iterator[Record]:
    if path.is_dir():
        return _folder(path, reading)
    reader = _READERS.get(_extension(path))
    if reader is None:
        raise InputError(
            f"{path} is not of a known format. DATA is a file that ends in "
            f"{', '.join(_READERS)} (or one of those and .gz), a folder of .txt files, "
            "or a prepared corpus."
        )
    return reader(path, reading)


def find_column(wanted: str, columns: Iterable[str]) -> str | None:
    """The column named `wanted`, or else the only one that differs by case or outer spaces."""
    alike = [name for name in columns if name.strip().casefold() == wanted.strip().casefold()]
    if wanted in alike:
        return wanted
    return alike[0] if len(alike) == 1 else None


def _extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _open(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, mode, **options) as file:
            yield file
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    wrong = (
        f"{path} is not {reading.encoding} text. "
        "Name its encoding, such as --encoding cp1252 or --encoding utf-16."
    )
    encoding = "utf-8-sig" if reading.encoding == "utf-8" else reading.encoding
    try:
        with _open(path, "rt", encoding=encoding) as file:
            for line in file:
                if "\0" in line:  # UTF-16 without its mark decodes as UTF-8 full of these
                    raise InputError(f"{wrong} It holds NUL characters.")
                yield line
    except UnicodeError as error:
        raise InputError(wrong) from error


def _plain(path: Path, reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(_lines(path, reading), start=1):
        if line.strip():
            yield Record(f"{path}, line {number}", {reading.text_field: line})


def _folder(path: Path, reading: Reading) -> Iterator[Record]:
    names = sorted(
        file.relative_to(path)
        for file in path.rglob("*")
        if _extension(file) == ".txt" and file.is_file()
    )
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    if not visible:
        raise InputError(f"{path} is a folder with no .txt files. Name a file in it instead.")
    if others := [
        f.name for f in sorted(path.iterdir()) if _extension(f) in _READERS.keys() - {".txt"}
    ]:
        warnings.warn(f"Only the .txt files in {path} are read, not {others[0]}.", stacklevel=2)
    for name in visible:
        text = "".join(_lines(path / name, reading))
        yield Record(str(path / name), {"file": name.as_posix(), reading.text_field: text})


def _json_lines(path: Path, reading: Reading) -> Iterator[Record]:
    for place, cells in _plain(path, reading):
        try:
            record = json.loads(cells[reading.text_field])
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", first_line(error))
            raise InputError(
                f"{place} is not JSON ({reason}). JSON Lines has one whole object on each line."
            ) from error
        if not isinstance(record, dict):
            raise InputError(f'{place} is not an object such as {{"text": "..."}}.')
        yield Record(place, record)


def _rows(path: Path, reading: Reading) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of 131,072 characters
    rows = csv.reader(
        _lines(path, reading),
        delimiter=reading.separator or ("\t" if _extension(path) == ".tsv" else ","),
        quoting=csv.QUOTE_NONE if reading.no_quotes else csv.QUOTE_MINIMAL,
        strict=True,  # otherwise a quote mark that is never closed swallows the rows after it
    )
    line, suspect = 1, rows.dialect.delimiter == "\t"
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                yield f"{path}, line {line}", row
            if suspect and rows.line_num > line:
                # Many TSV files quote nothing, and there two stray marks join the rows between.
                suspect = False
                warnings.warn(
                    f"{path}, lines {line} to {rows.line_num} are read as one row, since a quote "
                    "mark opens a cell there. If the file quotes no cells, pass --no-quotes.",
                    stacklevel=2,
                )
            line = rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a quote mark out of place. Pass --separator if the cells "
            "are separated by another character, or --no-quotes if the file quotes no cells."
        ) from error


def _header(rows: Iterator[tuple[str, list[str]]], reading: Reading) -> list[str]:
    """The first row, unless it is a title: one lone cell above a row with the text's column."""
    place, first = next(rows, ("", [reading.text_field]))
    header = first
    while find_column(reading.text_field, header) is None:
        is_title = sum(bool(cell.strip()) for cell in header) == 1
        header = next(rows, ("", []))[1]
        if (
            not is_title
            or not header
            or (len(header) == 1 and find_column(reading.text_field, header))
        ):
            advice = "Pass --text-field with one of those."
            if len(first) == 1:
                advice = (
                    "Pass --text-field with that name, or --separator if the cells are separated "
                    "by another character. The header must be the first row."
                )
            raise InputError(
                f'{place} has no column "{reading.text_field}" '
                f"(it has: {', '.join(first)[:300]}). {advice}"
            )
    named = [name for name in header if name.strip()]
    if twice := sorted({name for name in named if named.count(name) > 1}):
        raise InputError(f'{place} has two columns named "{twice[0]}". Rename one.')
    # Columns with no name would otherwise take each other's place.
    return [f"Unnamed: {at}" if name in header[:at] else name for at, name in enumerate(header)]


def _table(path: Path, reading: Reading) -> Iterator[Record]:
    rows = _rows(path, reading)
    header = _header(rows, reading)
    for place, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{place} has {len(row)} cells, and the header has {len(header)}. "
                "Put quote marks around a text that holds the separator."
            )
        cells = row + [""] * (len(header) - len(row))
        yield Record(place, dict(zip(header, cells, strict=False)))


def _parquet(path: Path, reading: Reading) -> Iterator[Record]:
    with _open(path, "rb") as file:
        blocks = pyarrow.parquet.ParquetFile(file).iter_batches()
        for row, cells in enumerate(cells for block in blocks for cells in block.to_pylist()):
            yield Record(f"{path}, row {row}", cells)


_READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_lines,  # as Yelp names its JSON Lines
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _plain,
}
