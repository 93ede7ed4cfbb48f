"""Split a long document into pieces that fit a model, or into passages of one subject."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import regex
from numpy.typing import ArrayLike

from ppl_models.data.config import DEFAULT_SPLITTER, Splitter
from ppl_models.data.document import Document, Piece

_WORD_END, _CHARACTER = regex.compile(r"\S(?=\s)"), regex.compile(r"\X")
_LINE_END = regex.compile(r"\S(?=[^\S\n]*\n)")
PASSAGE_BYTES = 2000  # of UTF-8, so that a passage says about as much in any script


def first_pieces(rows: ArrayLike) -> np.ndarray:
    """For each document, the place of the first in its run of equal rows: its own, unless split."""
    starts = np.diff(np.asarray(rows), prepend=-1) != 0
    return np.flatnonzero(starts)[starts.cumsum() - 1]


def passages_of(whole: Document) -> list[tuple[int, Document]]:
    """Each passage's start, and the passage as a document of its own. An empty text has none."""

    def too_long(each: Document) -> bool:
        return len(each.text.encode()) > PASSAGE_BYTES

    if whole.piece or too_long(whole):  # no prepared corpus holds the tokens of its passages
        whole = replace(whole, piece=None, origin=whole.origin._replace(splitter=None))
    if not too_long(whole):
        return [(0, whole)] if whole.text else []
    lines = [found.end() for found in _LINE_END.finditer(whole.text)]
    cut = pieces(whole, too_long, DEFAULT_SPLITTER, inside_sentences=True, seams=lines)
    return [(each.piece.start, replace(each, piece=None)) for each in cut if each.piece]


def pieces(
    whole: Document,
    too_long: Callable[[Document], bool],
    splitter: Splitter,
    inside_sentences: bool,
    seams: Sequence[int] = (),
) -> Iterator[Document]:
    """Halve a document until each piece fits. Each knows its source, and where it lies there.

    It is cut between sentences where it can be. With `inside_sentences`, a sentence that is too
    long by itself is cut between words, and such a word between characters. A cut at one
    of the `seams` comes first, if it leaves each side a quarter of the text.
    """
    preferred = np.array(seams, dtype=int)

    def halve(begin: int, breaks: np.ndarray, end: int) -> Iterator[Document]:
        text = whole.text[begin:end].lstrip()
        start = end - len(text)
        own = None if whole.breaks is None else tuple((breaks - start).tolist())
        piece = replace(whole, text=text.rstrip(), breaks=own, piece=_piece_at(whole, start))
        cuts = breaks
        if len(piece.text) < len(whole.text) and not too_long(piece):
            cuts = breaks[:0]
        elif inside_sentences and not len(breaks):
            cuts = start + _cuts_in_a_sentence(piece.text)
        if len(cuts):
            away = np.abs(cuts - (begin + end) / 2)
            is_preferred = np.isin(cuts, preferred) & (away <= (end - begin) / 4)
            cut = cuts[np.lexsort((away, ~is_preferred))[0]]
            yield from halve(begin, breaks[breaks < cut], cut)
            yield from halve(cut, breaks[breaks > cut], end)
        elif piece.text:
            yield piece

    return halve(0, np.array(whole.sentence_breaks(splitter), dtype=int), len(whole.text))


def _piece_at(whole: Document, start: int) -> Piece:
    """`whole` may itself be a piece, such as one that was prepared for a longer context."""
    outer = whole.piece or Piece(whole.digest, 0, "")
    gap_start = start
    while gap_start and whole.text[gap_start - 1].isspace():
        gap_start -= 1
    gap = whole.text[gap_start:start] if start else outer.gap
    return Piece(outer.source, outer.start + start, gap)


def _cuts_in_a_sentence(text: str) -> np.ndarray:
    """Only those in its middle half, so that the pieces are of a useful size."""
    for pattern in (_WORD_END, _CHARACTER):
        ends = np.array([found.end() for found in pattern.finditer(text)], dtype=int)
        if len(middle := ends[np.abs(ends - len(text) / 2) <= len(text) / 4]):
            return middle
    return np.arange(1, len(text))
