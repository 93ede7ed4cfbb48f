"""Which reader a path gets, and the readers of plain text and Parquet."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from ppl_models.data.json_records import json_file, json_lines
from ppl_models.data.options import Reading
from ppl_models.data.sources import MOST_CHARACTERS, Record, extension, lines, opened, too_large
from ppl_models.data.tables import delimited
from ppl_models.errors import InputError

_PARQUET_ROWS = 64  # in memory at a time


def read_records(path: Path, reading: Reading) -> Iterator[Record]:
    reader = _folder if path.is_dir() else _READERS.get(extension(path))
    if reader is None:
        raise InputError(
            f"{path} is not of a known format. DATA is a file that ends in "
            f"{', '.join(_READERS)} (or one of those and .gz), a folder of .txt files, "
            "or a prepared corpus."
        )
    return reader(path, reading)


def _plain(path: Path, reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(lines(path, reading), start=1):
        if line.strip():
            yield Record(f"{path}, line {number}", {reading.text_field: line})


def _folder(path: Path, reading: Reading) -> Iterator[Record]:
    names = sorted(
        file.relative_to(path)
        for file in path.rglob("*")
        if extension(file) == ".txt" and file.is_file()
    )
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    if not visible:
        raise InputError(f"{path} is a folder with no .txt files. Name a file in it instead.")
    if others := [
        f.name for f in sorted(path.iterdir()) if extension(f) in _READERS.keys() - {".txt"}
    ]:
        warnings.warn(f"Only the .txt files in {path} are read, not {others[0]}.", stacklevel=2)
    for name in visible:
        parts, size = [], 0
        for line in lines(path / name, reading):
            parts.append(line)
            if (size := size + len(line)) > MOST_CHARACTERS:
                raise too_large(path / name)
        cells = {"file": name.as_posix(), reading.text_field: "".join(parts)}
        yield Record(str(path / name), cells)


def _workbook(path: Path, reading: Reading) -> Iterator[Record]:
    from ppl_models.data.workbooks import workbook  # other formats need not wait for openpyxl

    return workbook(path, reading)


def _parquet(path: Path, reading: Reading) -> Iterator[Record]:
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
    ".txt": _plain,
}
