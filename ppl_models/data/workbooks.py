"""Records from a sheet of an Excel workbook."""

import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from ppl_models.data.config import ReadConfig
from ppl_models.data.headers import Row, filled, find_column
from ppl_models.data.sources import MOST_CHARACTERS, Record, opened, too_large
from ppl_models.data.tables import HEAD, table_records
from ppl_models.errors import InputError

MOST_WORKBOOK_BYTES = 500_000_000  # unpacked. Its strings are all in memory at once


def workbook(path: Path, reading: ReadConfig) -> Iterator[Record]:
    # A damaged workbook raises whatever its XML happens to cause.
    with opened(path, Exception) as file:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MOST_WORKBOOK_BYTES:
            raise InputError(
                f"{path} unpacks to over the limit of {MOST_WORKBOOK_BYTES:,} bytes for a "
                "workbook. Save it as CSV."
            )
        # One has what each formula last gave, and the other the formulas.
        results, typed = (
            openpyxl.load_workbook(file, read_only=True, data_only=each) for each in (True, False)
        )
        sheets = {sheet.title: (sheet, typed[sheet.title]) for sheet in results.worksheets}
        rows = _sheet_rows(path, *_sheet(path, sheets, reading))
        for place, cells, _ in table_records(rows, reading):
            yield Record(place, {k: "" if isinstance(v, _Fault) else v for k, v in cells.items()})


def _sheet(path: Path, sheets: dict[str, Any], reading: ReadConfig) -> Any:
    """The one that is named, or else the only one with the text's column."""
    if reading.sheet is not None:
        if (name := find_column(reading.sheet, sheets)) is None:
            raise InputError(
                f'{path} has no sheet "{reading.sheet}" (it has: {", ".join(sheets)}).'
            )
        return sheets[name]
    heads = {name: [*islice(_sheet_rows(path, *sheet), HEAD)] for name, sheet in sheets.items()}
    fitting = [
        name
        for name, head in heads.items()
        if any(reading.no_header or find_column(reading.text_field, row) for _, row in head)
    ]
    if len(fitting) > 1:
        what = "data" if reading.no_header else f'the column "{reading.text_field}"'
        raise InputError(
            f"{path} has {what} in the sheets {', '.join(fitting)}. Pass --sheet with one of those."
        )
    return sheets[next(chain(fitting, filter(heads.get, heads), heads))]


def _sheet_rows(path: Path, results: Any, typed: Any) -> Iterator[Row]:
    for sheet in (results, typed):
        sheet.reset_dimensions()  # some programs state too few, and the rest would be dropped
    for number, cells in enumerate(zip(results.rows, typed.rows, strict=True), start=1):
        place, row = f"{path}, sheet {results.title}, row {number}", [*map(_cell_text, *cells)]
        if sum(map(len, row)) > MOST_CHARACTERS:
            raise too_large(place)
        if filled(row):
            yield place, row


class _Fault(str):
    """Such as #NAME?, which a spreadsheet puts in place of a text that it took for a formula."""


def _cell_text(result: Any, typed: Any) -> str:
    if result.data_type == "e":
        return _Fault(result.value)
    # pandas writes a text that begins with = as a formula, which has never been computed.
    value = typed.value if (result.value, result.data_type) == (None, "n") else result.value
    return "" if value is None else unescape(str(value))
