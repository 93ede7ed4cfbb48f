"""Which documents a model keeps, splits or skips, and how the user is told."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from ppl_models.data.config import LengthConfig, Splitter
from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document, Skip, SkippedPiece
from ppl_models.data.pieces import pieces
from ppl_models.errors import InputError, counted, warn


class Measure(Protocol):
    """What a model's tokenizer knows of a document."""

    @property
    def splitter(self) -> Splitter: ...

    def token_count(self, document: Document) -> int: ...

    def overflows(self, document: Document) -> bool:
        """Whether it is too long for the model."""

    def reason_to_skip(self, document: Document) -> str | None:
        """Why the model cannot take it as it is, if it cannot."""

    def can_split(self, document: Document) -> bool:
        """Whether short enough pieces of it would fit."""


def fitted(
    document: Document, measure: Measure, lengths: LengthConfig
) -> Iterator[Document | Skip]:
    """The document itself, or its pieces, or why it is left out."""

    def filtered(each: Document) -> str | None:
        if lengths.min_tokens is None and lengths.max_tokens is None:
            return None  # and a huge text need not be tokenised
        return lengths.reason_to_skip(measure.token_count(each))

    def too_long(each: Document) -> bool:
        most = lengths.max_tokens if lengths.split_long else None
        return measure.overflows(each) or (most is not None and measure.token_count(each) > most)

    if not lengths.split_long and (reason := filtered(document)):
        yield Skip(document.row, reason)
        return
    parts = iter([document])
    splits = lengths.split_long or not lengths.skip_long
    if splits and too_long(document) and measure.can_split(document):
        parts = pieces(document, too_long, measure.splitter, not lengths.skip_long)
    for part in parts:
        reason = (filtered(part) if lengths.split_long else None) or measure.reason_to_skip(part)
        if not reason:
            yield part
        elif part.piece is None:
            yield Skip(part.row, reason)
        else:
            yield SkippedPiece(part.row, reason)


def report_skipped(corpus: Corpus) -> None:
    report_skips(corpus.source_count, corpus.skipped)


def report_skips(kept: int, skipped: Sequence[Skip]) -> None:
    """Warn of the documents that were left out. It is an error if that is all of them."""
    counts = Counter(skip.reason for skip in skipped)
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in counts.items())
    if not kept:
        why = f" (skipped: {reasons})" if reasons else ""
        raise InputError(f"There is no document to use{why}.")
    of_pieces = sum(isinstance(skip, SkippedPiece) for skip in skipped)
    lost = []
    if whole := len(skipped) - of_pieces:
        lost.append(f"{whole:,} of {counted(kept + whole, 'document')}")
    if of_pieces:
        lost.append(f"{counted(of_pieces, 'piece')} of long documents")
    if lost:
        warn(f"Skipped {' and '.join(lost)}: {reasons}.")


def report_splits(sizes: Sequence[int]) -> None:
    """`sizes` has the number of pieces of each document that was split."""
    if sizes:
        warn(
            f"Split {counted(len(sizes), 'long document')} into {sum(sizes):,} pieces. The model "
            "reads each piece alone, and results join them again."
        )
