"""Write texts with their other columns, in a format that `Corpus.read` reads."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ppl_models.errors import InputError, first_line

_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".txt")


def check_writable(
    path: Path, overwrite: bool, columns: Sequence[str], texts: Sequence[str]
) -> None:
    """Before the work. `columns` are those beside the text."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} must end in one of: {', '.join(_SUFFIXES)}.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Pass --overwrite to replace it.")
    if path.suffix.lower() == ".txt" and (columns or any("\n" in text for text in texts)):
        lost = f"the column {columns[0]}" if columns else "a text of several lines"
        raise InputError(f"A .txt file cannot hold {lost}. Write a .jsonl or a .csv.")


def write_records(path: Path, records: Sequence[Mapping[str, Any]], text_field: str) -> None:
    """The file appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, suffix = path.with_name(f".{path.name}.partial"), path.suffix.lower()
    try:
        if suffix in (".txt", ".jsonl"):
            lines = (
                record[text_field]
                if suffix == ".txt"
                else json.dumps(record, ensure_ascii=False, default=str)
                for record in records
            )
            partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        elif suffix == ".parquet":
            pd.DataFrame(records, dtype=object).to_parquet(partial, index=False)
        else:  # as objects, so that a gap does not turn a column's integers into floats
            separator = "\t" if suffix == ".tsv" else ","
            pd.DataFrame(records, dtype=object).to_csv(partial, sep=separator, index=False)
        partial.replace(path)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot write {path}: {first_line(error)}. Try a .jsonl.") from error
    finally:
        partial.unlink(missing_ok=True)
