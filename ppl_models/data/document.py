"""One document, as read and as tokenised."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppl_models.data.config import Splitter
from ppl_models.data.sentences import sentence_breaks

T = TypeVar("T")

EMPTY = "empty"  # the reason for skipping a record with no text


class Encoding(NamedTuple):
    """A document under one tokenizer. It has no markers: a batch adds them."""

    tokens: np.ndarray
    title: np.ndarray
    token_breaks: np.ndarray  # where each sentence but the first starts, in tokens
    text_breaks: np.ndarray  # the same, in characters


class Skip(NamedTuple):
    """A record that was left out."""

    row: int
    reason: str


class SkippedPiece(Skip):
    """A piece that was left out. Other pieces of its record may have been kept."""


class Piece(NamedTuple):
    """Where a text lies in the longer one that it was cut from."""

    source: int  # the digest of that whole text
    start: int  # in characters
    gap: str  # the white space just before it


class Origin(NamedTuple):
    """Where documents were read from, and how."""

    path: Path | None = None
    columns: Mapping[str, Any] = {}  # `text_field`, `title_field` and `no_header`, if known
    splitter: Splitter | None = None  # that of a prepared corpus


@dataclass(frozen=True)
class Document:
    """`row` is the record's place in its source, from 0; `fields` are its other columns.

    `breaks` are where its sentences end, if it was given as a list of them. `piece` is set if it
    was cut from a longer document, whose title, fields and row it then has.
    """

    text: str
    title: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    row: int = 0
    breaks: tuple[int, ...] | None = field(default=None, repr=False)
    origin: Origin = field(default=Origin(), repr=False, compare=False)
    piece: Piece | None = field(default=None, repr=False, compare=False)
    # By tokenizer and splitter, so that slices and epochs tokenise a text only once.
    encodings: dict[tuple[str, Splitter], Encoding] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @cached_property
    def digest(self) -> int:
        return text_digest(self.text)

    @property
    def source_digest(self) -> int:
        """That of the whole document, which all its pieces share."""
        return self.digest if self.piece is None else self.piece.source

    @property
    def digests(self) -> list[int]:
        """Its own, and for a piece also that of the whole document."""
        return [self.digest] if self.piece is None else [self.digest, self.piece.source]

    def sentence_breaks(self, splitter: Splitter) -> Sequence[int]:
        return sentence_breaks(self.text, splitter) if self.breaks is None else self.breaks


def text_digest(text: str) -> int:
    """A 63-bit hash."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def blocks(items: Iterable[T], size: int = 512) -> Iterator[list[T]]:
    rest = iter(items)
    while block := list(islice(rest, size)):
        yield block


def normalise(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").strip())
