"""Split a document that is too long between its sentences."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from ppl_models.data.document import Document
from ppl_models.data.sentences import sentence_breaks


def first_pieces(rows: ArrayLike) -> np.ndarray:
    """For each document, the place of the first in its run of equal rows: its own, unless split."""
    starts = np.diff(np.asarray(rows), prepend=-1) != 0
    return np.flatnonzero(starts)[starts.cumsum() - 1]


def pieces(whole: Document, too_long: Callable[[Document], bool]) -> Iterator[Document]:
    """It is halved until each piece fits or is one sentence. Each keeps all but the text."""

    def halve(start: int, breaks: np.ndarray, end: int) -> Iterator[Document]:
        piece = Document(whole.text[start:end].strip(), whole.title, whole.fields, whole.row)
        if len(breaks) and (len(piece.text) == len(whole.text) or too_long(piece)):
            at = np.abs(breaks - (start + end) / 2).argmin()
            yield from halve(start, breaks[:at], breaks[at])
            yield from halve(breaks[at], breaks[at + 1 :], end)
        elif piece.text:
            yield piece

    return halve(0, np.array(sentence_breaks(whole.text), dtype=int), len(whole.text))
