"""Records from rows of cells under a header, and those rows from CSV and TSV."""

import ast
import csv
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ppl_models.data.config import ReadConfig
from ppl_models.data.headers import Row, filled, find_column, find_header, quoted_with_apostrophes
from ppl_models.data.sources import MOST_CHARACTERS, Record, extension, lines, too_large
from ppl_models.errors import InputError, warn

HEAD = 20  # rows among which the header is

# What a spreadsheet would run as a formula. We write an apostrophe before it, and read without.
_FORMULA = re.compile(r"'*\s*(?![-+]?\d[\d.,]*(?:[eE][-+]?\d+)?\s*$)[-=+@]")
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_LIST = re.compile(rf"\[\s*(?:(?:{_STRING})\s*,?\s*)*+\]", re.DOTALL)
_QUOTATION = re.compile(r"'[^']*\w'(?!\w)")  # as in: '-ish' is a suffix


def as_cell(value: Any) -> Any:
    """A value for a CSV or TSV file, in a form that a spreadsheet shows and does not run."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def delimited(path: Path, reading: ReadConfig) -> Iterator[Record]:
    try:
        yield from table_records(_delimited_rows(path, reading), reading)
    except InputError as error:
        if _needs_apostrophes_as_quotes(path, reading):
            raise quoted_with_apostrophes(path) from error
        raise


def _needs_apostrophes_as_quotes(path: Path, reading: ReadConfig) -> bool:
    """Whether the whole file is a table if they quote its cells, and is none if nothing does."""

    def is_table(rows: Iterator[Row]) -> bool:
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            return sum(1 for _ in table_records(rows, reading)) > 0
        return False

    # An apostrophe inside a cell is doubled, or as Weka writes it, follows a backslash.
    quoted = (_delimited_rows(path, reading, "'", escape) for escape in (None, "\\"))
    unquoted = _delimited_rows(path, reading.model_copy(update={"no_quotes": True}))
    return any(map(is_table, quoted)) and not is_table(unquoted)


def table_records(rows: Iterator[Row], reading: ReadConfig) -> Iterator[Record]:
    if not (head := list(islice(rows, HEAD))):
        return
    header, before = find_header(head, reading)
    text_column = find_column(reading.text_field, header) or ""
    for place, row in chain(head[before:], rows):
        if filled(row[len(header) :]):
            above = "the first rows have" if reading.no_header else "the header has"
            raise InputError(
                f"{place} has {len(row)} cells, and {above} {len(header)}. "
                "Put double quote marks around a text that holds the separator."
            )
        cells: dict[str, Any] = dict(zip(header, chain(row, [""] * len(header)), strict=False))
        cells[text_column] = _sentences_or_text(cells[text_column])
        yield Record(place, cells)


def _sentences_or_text(cell: str) -> str | list[str]:
    """pandas writes a list of sentences as Python spells it, and an array without the commas."""
    if _LIST.fullmatch(cell):
        # The warnings are of backslashes, as in LaTeX.
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [*map(ast.literal_eval, re.findall(_STRING, cell, re.DOTALL))]
    return cell


def _from_cell(cell: str) -> str:
    is_guarded = cell.startswith("'") and _FORMULA.match(cell) and not _QUOTATION.match(cell)
    return cell[1:] if is_guarded else cell


def _separator(path: Path, head: list[str], reading: ReadConfig) -> str:
    """The extension's, unless the header has none of those and does have another."""
    usual = "\t" if extension(path) == ".tsv" else ","
    cell = rf"""[ "']*{re.escape(reading.text_field)}[ "']*"""
    name = re.compile(rf"(?:^|[,;\t|]){cell}(?:[,;\t|]|$)", re.IGNORECASE)
    header = next((line for line in head if name.search(line)), None)
    if header is None or reading.no_header:
        return separator_of_data([line for line in head if line.strip()], usual)
    with suppress(csv.Error):  # one column
        return usual if usual in header else csv.Sniffer().sniff(header[:4096], ",;\t|").delimiter
    return usual


def separator_of_data(head: list[str], usual: str) -> str:
    """With no header to show it, it is the one that gives every row the same number of cells."""

    def width(separator: str) -> int:
        with suppress(csv.Error):
            rows = list(csv.reader(head, delimiter=separator))
            # The last may be cut off inside a cell.
            widths = {len(row) for row in rows[: max(2, len(rows) - 1)]}
            return widths.pop() if len(widths) == 1 else 0
        return 0

    return next((mark for mark in ("\t", usual, ";", "|", ",") if mark and width(mark) > 1), usual)


def _delimited_rows(
    path: Path, reading: ReadConfig, quote: str = '"', escape: str | None = None
) -> Iterator[Row]:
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
        quotechar=quote,
        escapechar=escape,
        quoting=csv.QUOTE_NONE if reading.no_quotes else csv.QUOTE_MINIMAL,
        strict=True,  # otherwise a quote mark that is never closed swallows the rows after it
    )
    suspect = rows.dialect.delimiter == "\t"
    try:
        for row in rows:
            if filled(row):
                yield f"{path}, line {line}", [*map(_from_cell, row)]
            if suspect and rows.line_num > line:
                # Many TSV files quote nothing, and there two stray marks join the rows between.
                suspect = False
                warn(
                    f"{path}, lines {line} to {rows.line_num} are read as one row, since a quote "
                    "mark opens a cell there. If the file quotes no cells, pass --no-quotes."
                )
            line, size = rows.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a quote mark out of place. Pass --separator if the cells "
            "are separated by another character, or --no-quotes if the file quotes no cells."
        ) from error
