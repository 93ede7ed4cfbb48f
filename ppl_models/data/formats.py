"""Which reader a path gets, and the reader of Parquet."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow
import pyarrow.parquet

from ppl_models.data.config import ReadConfig
from ppl_models.data.folders import folder
from ppl_models.data.headers import find_column
from ppl_models.data.json_records import json_file, json_lines
from ppl_models.data.plain_text import text_file
from ppl_models.data.sources import (
    MOST_CHARACTERS,
    MissingColumn,
    Record,
    extension,
    opened,
    too_large,
)
from ppl_models.data.tables import delimited
from ppl_models.errors import InputError

_PARQUET_ROWS = 64  # in memory at a time


def read_records(path: Path, reading: ReadConfig) -> Iterator[Record]:
    reader = folder if path.is_dir() else _READERS.get(extension(path))
    if reader is None:
        raise InputError(
            f"{path} is not of a known format. DATA is a file that ends in "
            f"{', '.join(_READERS)} (or one of those and .gz), a folder of text or "
            "Markdown files, or a prepared corpus."
        )
    is_blank = path.is_file() and not path.stat().st_size
    records = iter(()) if is_blank else reader(path, reading)
    if (first := next(records, None)) is None:
        raise InputError(f"{path} is empty: it has no documents.")
    for flag, name in (
        ("--text-field", reading.text_field),
        ("--title-field", reading.title_field),
    ):
        if name and find_column(name, first.cells) is None:
            # A later record may have it. A pass of its own finds out before any work is done.
            _require_column(path, name, flag, reader(path, reading))
    return chain([first], records)


def _require_column(path: Path, name: str, flag: str, records: Iterable[Record]) -> None:
    columns: dict[str, None] = {}  # every name seen, in order
    for record in records:
        if find_column(name, record.cells) is not None:
            return
        columns.update(dict.fromkeys(record.cells))
    raise MissingColumn(
        f'{path} has no column "{name}" (it has: {", ".join(columns)[:300]}). '
        f"Pass {flag} with one of those.",
        name,
    )


def _workbook(path: Path, reading: ReadConfig) -> Iterator[Record]:
    from ppl_models.data.workbooks import workbook

    return workbook(path, reading)


def _parquet(path: Path, reading: ReadConfig) -> Iterator[Record]:
    with opened(path, pyarrow.ArrowException) as file:
        table = pyarrow.parquet.ParquetFile(file)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > 4 * MOST_CHARACTERS * max(group.num_rows, 1):
                raise too_large(f"A row of {path}")
        blocks = table.iter_batches(_PARQUET_ROWS)
        for row, cells in enumerate(cells for block in blocks for cells in block.to_pylist()):
            if sum(len(each) for each in cells.values() if isinstance(each, str)) > MOST_CHARACTERS:
                raise too_large(f"{path}, row {row}")
            yield Record(f"{path}, row {row}", cells)


_READERS = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_file,
    ".csv": delimited,
    ".tsv": delimited,
    ".xlsx": _workbook,
    ".xlsm": _workbook,
    ".parquet": _parquet,
    ".txt": text_file,
}
