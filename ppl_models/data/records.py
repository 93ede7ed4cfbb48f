"""Records become documents, or are skipped with a reason."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.data.document import EMPTY, Document, Origin, Skip, normalise
from ppl_models.data.headers import find_column
from ppl_models.data.sources import Record
from ppl_models.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD = re.compile(r"[!-~]*[A-Za-z0-9]|[!-/:-@]+")  # or a mark, but not a sentence such as "Yes."


def to_documents(
    records: Iterable[Record], text_field: str, title_field: str | None, origin: Origin
) -> Iterator[Document | Skip]:
    for row, (place, cells, reason_to_skip) in enumerate(records):
        if reason_to_skip:
            yield Skip(row, reason_to_skip)
            continue
        taken: dict[str | None, tuple[Any, str]] = {}
        for wanted in filter(None, (text_field, title_field)):
            if (column := find_column(wanted, cells)) is not None:
                taken[wanted] = (cells.pop(column), f'{place}: "{column}"')
        text, breaks = _text_and_breaks(*taken.get(text_field, ("", place)))
        title = _text(*taken.get(title_field, ("", place)))
        if not text:
            yield Skip(row, EMPTY)
        elif _SURROGATE.search(text + title):
            yield Skip(row, "not valid Unicode")
        else:
            yield Document(text, title if title_field else None, cells, row, breaks, origin)


def _text_and_breaks(value: Any, place: str) -> tuple[str, tuple[int, ...] | None]:
    """A list is of a document's sentences, which a space then joins."""
    if not isinstance(value, list | tuple | np.ndarray):
        return _text(value, place), None
    sentences = [text for each in value if (text := _text(each, f"{place} has an item that"))]
    if (
        len(sentences) > 2
        and all(" " not in each for each in sentences)
        and 2 * sum(bool(_WORD.fullmatch(each)) for each in sentences) > len(sentences)
    ):
        raise InputError(
            f"{place} is a list of words: {value!r:.60}. A text is a string, or a list of its "
            "sentences. Join the words with spaces."
        )
    ends = accumulate(len(sentence) + 1 for sentence in sentences[:-1])
    return " ".join(sentences), tuple(end - 1 for end in ends)


def _text(value: Any, place: str) -> str:
    if isinstance(value, str):
        return normalise(value)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    raise InputError(f"{place} is of type {type(value).__name__}, not text: {value!r:.60}")
