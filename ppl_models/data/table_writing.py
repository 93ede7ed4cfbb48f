"""Write a copy of a data file with new texts, in a format that `Corpus.read` reads."""

import csv
import json
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from ppl_models.data.config import ReadConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import OutputFile
from ppl_models.data.formats import read_records
from ppl_models.data.headers import find_column
from ppl_models.data.prepared import is_prepared
from ppl_models.data.tables import as_cell
from ppl_models.errors import InputError, first_line

_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".txt")


def json_lines(records: Iterable[object]) -> str:
    return "".join(json.dumps(each, ensure_ascii=False, default=str) + "\n" for each in records)


def records_of(
    source: Path, reading: ReadConfig, corpus: Corpus, rows: Iterable[int]
) -> dict[int, dict[Any, Any]]:
    """These rows of the source that `corpus` was read from, with their own columns in order."""
    if is_prepared(source):
        return {
            each.row: {reading.text_field: each.text}
            | ({} if each.title is None else {"title": each.title})
            | {**each.fields}
            for each in corpus.whole()
        }
    wanted = {*rows}
    records = islice(read_records(source, reading), max(wanted, default=-1) + 1)
    return {row: record.cells for row, record in enumerate(records) if row in wanted}


class TableCopy:
    """`corpus` was read from `source` by `reading`. Make one before the work: it checks `out`."""

    def __init__(self, out: OutputFile, source: Path, reading: ReadConfig, corpus: Corpus) -> None:
        self.out, self.path, self.source, self.reading = out, out.path, source, reading
        self.suffix = self.path.suffix.lower()
        if self.suffix not in _SUFFIXES:
            raise InputError(f"{self.path} must end in one of: {', '.join(_SUFFIXES)}.")
        self.records = records_of(source, reading, corpus, corpus.rows)
        columns = [name for each in corpus for name in each.fields] + ["title"] * corpus.has_titles
        if self.suffix == ".txt" and (columns or any("\n" in text for text in corpus.texts)):
            lost = f"the column {columns[0]}" if columns else "a text of several lines"
            raise InputError(f"A .txt file cannot hold {lost}. Write a .jsonl or a .csv.")

    def write(self, rows: Sequence[int], texts: Sequence[str]) -> None:
        """A record for each text, with the other columns of its row in the source."""
        records = [
            own | {find_column(self.reading.text_field, own): text}
            for own, text in zip(map(self.records.__getitem__, rows), texts, strict=True)
        ]
        try:
            with self.out.writing() as partial:
                self._write(partial, records, texts)
        except (TypeError, ValueError, csv.Error) as error:
            reason = first_line(error)
            raise InputError(f"Cannot write {self.path}: {reason}. Try a .jsonl.") from error

    def _write(self, file: Path, records: list[dict[Any, Any]], texts: Sequence[str]) -> None:
        # Tables hold objects, so that a gap does not turn a column's integers into floats.
        if self.suffix == ".txt":
            file.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
        elif self.suffix == ".jsonl":
            file.write_text(json_lines(records), encoding="utf-8", errors="backslashreplace")
        elif self.suffix != ".parquet":
            quoting = csv.QUOTE_NONE if self.reading.no_quotes else csv.QUOTE_MINIMAL
            separator = "\t" if self.suffix == ".tsv" else ","
            mark = None if self.reading.no_quotes else '"'
            cells = [{as_cell(name): as_cell(cell) for name, cell in r.items()} for r in records]
            pd.DataFrame(cells, dtype=object).to_csv(
                file,
                sep=separator,
                header=not self.reading.no_header,
                index=False,
                quoting=quoting,
                quotechar=mark,
            )
        elif self.source.suffix.lower() == ".parquet":
            types = pyarrow.parquet.read_schema(self.source)
            at = types.get_field_index(name := find_column(self.reading.text_field, types.names))
            if pyarrow.types.is_nested(types.field(at).type):  # it held lists of sentences
                types = types.set(at, pyarrow.field(name, pyarrow.string()))
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, types), file)
        else:
            pd.DataFrame(records, dtype=object).to_parquet(file, index=False)
