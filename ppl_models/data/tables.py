"""Records from rows of cells under a header, and those rows from CSV and TSV."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from ppl_models.data.options import Reading
from ppl_models.data.sources import MOST_CHARACTERS, Record, extension, lines, too_large
from ppl_models.errors import InputError

HEAD = 20  # rows among which the header is
Row = tuple[str, list[str]]  # its place, and its cells


def find_column(wanted: str, columns: Iterable[str]) -> str | None:
    """The column named `wanted`, or else the only one that differs by case or outer spaces."""
    alike = [name for name in columns if name.strip().casefold() == wanted.strip().casefold()]
    if wanted in alike:
        return wanted
    return alike[0] if len(alike) == 1 else None


def delimited(path: Path, reading: Reading) -> Iterator[Record]:
    return table_records(_delimited_rows(path, reading), reading)


def table_records(rows: Iterator[Row], reading: Reading) -> Iterator[Record]:
    header = _header(rows, reading)
    for place, row in rows:
        if filled(row[len(header) :]):
            raise InputError(
                f"{place} has {len(row)} cells, and the header has {len(header)}. "
                "Put quote marks around a text that holds the separator."
            )
        cells = row + [""] * (len(header) - len(row))
        yield Record(place, dict(zip(header, cells, strict=False)))


def _header(rows: Iterator[Row], reading: Reading) -> list[str]:
    """The first row with the text's column. Any above it must be titles."""
    above: list[Row] = []
    for place, row in islice(rows, HEAD):
        if find_column(reading.text_field, row) is not None:
            if not all(_is_title(title, row) for _, title in above):
                break
            named = [name for name in row if name.strip()]
            if twice := sorted({name for name in named if named.count(name) > 1}):
                raise InputError(f'{place} has two columns named "{twice[0]}". Rename one.')
            # Columns with no name would otherwise take each other's place.
            return [f"Unnamed: {at}" if name in row[:at] else name for at, name in enumerate(row)]
        above.append((place, row))
    if not above:
        return []
    place, widest = max(above[:3], key=lambda row: filled(row[1]))
    advice = "Pass --text-field with one of those."
    if len(widest) == 1:
        advice = (
            "Pass --text-field with that name, or --separator if the cells are separated by "
            "another character. A header of one column must be the first row."
        )
    names = ", ".join(widest)[:300]
    raise InputError(f'{place} has no column "{reading.text_field}" (it has: {names}). {advice}')


def _is_title(row: list[str], header: list[str]) -> bool:
    """It has fewer cells and ends sooner. A header with an unnamed index has only the first."""
    own, other = ([at for at, cell in enumerate(each) if cell.strip()] for each in (row, header))
    return len(own) < len(other) and own[-1] < other[-1]


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _separator(path: Path, head: list[str], reading: Reading) -> str:
    """The extension's, unless the header has none of those and does have another."""
    usual = "\t" if extension(path) == ".tsv" else ","
    name = re.compile(rf'(?:^|[,;\t|])[ "]*{re.escape(reading.text_field)}[ "]*(?:[,;\t|]|$)', re.I)
    header = next((line for line in head if name.search(line)), usual)
    with suppress(csv.Error):  # one column
        return usual if usual in header else csv.Sniffer().sniff(header[:4096], ",;\t|").delimiter
    return usual


def _delimited_rows(path: Path, reading: Reading) -> Iterator[Row]:
    source, line, size = lines(path, reading), 1, 0
    head = list(islice(source, 2 * HEAD))

    def limited() -> Iterator[str]:  # a row may have many lines
        nonlocal size
        for text in chain(head, source):
            if (size := size + len(text)) > MOST_CHARACTERS:
                raise InputError(f"{too_large(f'{path}, line {line}')} Is a quote left open?")
            yield text

    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of 131,072 characters
    rows = csv.reader(
        limited(),
        delimiter=reading.separator or _separator(path, head, reading),
        quoting=csv.QUOTE_NONE if reading.no_quotes else csv.QUOTE_MINIMAL,
        strict=True,  # otherwise a quote mark that is never closed swallows the rows after it
    )
    suspect = rows.dialect.delimiter == "\t"
    try:
        for row in rows:
            if filled(row):
                yield f"{path}, line {line}", row
            if suspect and rows.line_num > line:
                # Many TSV files quote nothing, and there two stray marks join the rows between.
                suspect = False
                warnings.warn(
                    f"{path}, lines {line} to {rows.line_num} are read as one row, since a quote "
                    "mark opens a cell there. If the file quotes no cells, pass --no-quotes.",
                    stacklevel=2,
                )
            line, size = rows.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a quote mark out of place. Pass --separator if the cells "
            "are separated by another character, or --no-quotes if the file quotes no cells."
        ) from error
