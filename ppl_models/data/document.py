"""One document, as read and as tokenised."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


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


@dataclass(frozen=True)
class Document:
    """`row` is the record's place in its source, from 0; `fields` are its other columns."""

    text: str
    title: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    row: int = 0
    # By tokenizer fingerprint, so that slices and epochs tokenise a text only once.
    encodings: dict[str, Encoding] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @cached_property
    def digest(self) -> int:
        """A 63-bit hash of the text alone."""
        return int.from_bytes(hashlib.blake2b(self.text.encode(), digest_size=8).digest()) >> 1


def blocks(items: Iterable[T], size: int = 512) -> Iterator[list[T]]:
    rest = iter(items)
    while block := list(islice(rest, size)):
        yield block


def normalise(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").strip())
