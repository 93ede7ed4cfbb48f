"""Read a prepared corpus of any earlier format as one of today's. The file is never changed."""

import json
from typing import Any

import h5py
import numpy as np

from ppl_models.data.document import text_digest
from ppl_models.data.joining import WHOLE


def attributes_of(file: h5py.File) -> dict[str, Any]:
    """Format 1 does not name its columns, and its sentences are Punkt's."""
    return {"splitter": "punkt", "columns": "{}", **file.attrs}


def document_entry(line: bytes) -> list[Any]:
    """[text, title, fields, breaks, gap]. Format 1 lacks the last two, and format 2 the last."""
    stored = json.loads(line)
    return stored + [None, None, None, None, " "][len(stored) :]


def skipped_entry(line: bytes) -> list[Any]:
    """[row, reason, whether it is a piece]. Formats 1 and 2 lack the last."""
    return [*json.loads(line), False][:3]


def sources_and_starts(file: h5py.File) -> tuple[np.ndarray, np.ndarray]:
    """The datasets "source" and "start". In formats 1 and 2, pieces share only a row.

    Their whole text is lost. Its first piece's digest stands for it, as it did in the file's parts.
    """
    if file.attrs["format"] >= 3:
        return file["source"][:], file["start"][:]
    rows = file["row"][:]
    sources, starts = np.full(len(rows), WHOLE), np.zeros(len(rows), dtype=int)
    _, firsts, sizes = np.unique(rows, return_index=True, return_counts=True)
    for first, size in zip(firsts[sizes > 1], sizes[sizes > 1], strict=True):
        own = slice(first, first + size)
        texts = [json.loads(line)[0] for line in file["documents"][own]]
        sources[own] = text_digest(texts[0])
        starts[own] = np.cumsum([0, *(len(text) + 1 for text in texts[:-1])])
    return sources, starts
