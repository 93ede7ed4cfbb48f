"""Records become documents, or are skipped with a reason."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from ppl_models.data.document import Document, Skip, normalise
from ppl_models.data.sources import Record
from ppl_models.data.tables import find_column
from ppl_models.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")


def to_documents(
    records: Iterable[Record], text_field: str, title_field: str | None, source: str
) -> Iterator[Document | Skip]:
    columns: dict[str, None] = {}  # every name seen, in order
    found = set()
    for row, (place, cells) in enumerate(records):
        columns.update(dict.fromkeys(cells))
        taken: dict[str | None, str] = {}
        for wanted in filter(None, (text_field, title_field)):
            if (column := find_column(wanted, cells)) is not None:
                found.add(wanted)
                taken[wanted] = _text(cells.pop(column), f'{place}: "{column}"')
        text, title = taken.get(text_field, ""), taken.get(title_field, "")
        if not text:
            yield Skip(row, "empty")
        elif _SURROGATE.search(text + title):
            yield Skip(row, "not valid Unicode")
        else:
            yield Document(text, title if title_field else None, cells, row)
    for flag, name in (("--text-field", text_field), ("--title-field", title_field)):
        if columns and name and name not in found:
            raise InputError(
                f'{source} has no column "{name}" (it has: {", ".join(columns)[:300]}). '
                f"Pass {flag} with one of those."
            )


def _text(value: Any, place: str) -> str:
    if isinstance(value, str):
        return normalise(value)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    raise InputError(f"{place} is of type {type(value).__name__}, not text: {value!r:.60}")
