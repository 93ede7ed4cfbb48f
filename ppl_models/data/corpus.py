"""A corpus: documents in their source's order, and an account of those left out."""

import hashlib
import json
import math
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Self, overload

import pandas as pd

from ppl_models.data.document import Document, Skip
from ppl_models.data.formats import Record, read_records
from ppl_models.data.options import Reading
from ppl_models.data.prepared import is_prepared, read_prepared
from ppl_models.data.records import to_documents
from ppl_models.errors import InputError, counted


class Corpus(Sequence[Document]):
    """Documents from any iterable of strings, or from a file with `Corpus.read`.

    An empty or missing text is left out and listed in `skipped`. Documents of other corpora are
    taken as they are, with their titles, fields and rows.
    """

    documents: list[Document]
    skipped: list[Skip]

    def __init__(
        self, texts: Iterable[str] | Iterable[Document], titles: Iterable[str] | None = None
    ) -> None:
        items = _listed(texts, "texts")
        if titles is None and items and all(isinstance(item, Document) for item in items):
            self.documents, self.skipped = items, []
            return
        cells = [{"text": text} for text in items]
        if titles is not None:
            titles = _listed(titles, "titles")
            if len(titles) != len(cells):
                raise InputError(f"There are {len(cells)} texts, but {len(titles)} titles.")
            for record, title in zip(cells, titles, strict=True):
                record["title"] = title
        records = (Record(f"Item {row}", record) for row, record in enumerate(cells))
        title_field = None if titles is None else "title"
        self.documents, self.skipped = to_documents(records, "text", title_field, "The input")

    @classmethod
    def read(cls, path: str | os.PathLike[str], text_field: str = "text", **options: Any) -> Self:
        """Read a file, a folder of .txt files or a prepared corpus.

        The options are `title_field`, `encoding`, `separator`, `no_quotes` and `part`.
        """
        reading = Reading.parse({"text_field": text_field, **options})
        path = Path(path).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if is_prepared(path):
            return cls._of(*read_prepared(path, reading))
        if reading.part not in (None, "all"):
            raise InputError(f"{path} has no parts. `prepare --split` makes a corpus that has.")
        records = read_records(path, reading)
        return cls._of(*to_documents(records, reading.text_field, reading.title_field, str(path)))

    @classmethod
    def _of(cls, documents: Iterable[Document], skipped: Iterable[Skip] = ()) -> Self:
        corpus = cls([])
        corpus.documents, corpus.skipped = list(documents), sorted(skipped)
        return corpus

    def split(self, *shares: float) -> tuple[Self, ...]:
        """Parts of about these relative sizes.

        A hash of its text places each document, so duplicates stay together, and a document
        stays in its part when others are added.
        """
        if len(shares) < 2 or not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise InputError(f"A split is two or more shares of 0 or more, not {shares}.")
        edges = [total / sum(shares) * 2**63 for total in accumulate(shares[:-1])]
        parts: list[list[Document]] = [[] for _ in shares]
        for document in self.documents:
            parts[bisect_right(edges, document.digest)].append(document)
        return tuple(self._of(part) for part in parts)

    def head(self, n: int) -> Self:
        """The first `n` documents, with what was skipped on the way to them."""
        end = self.documents[n - 1].row if 0 < n < len(self) else math.inf
        return self._of(self.documents[:n], (skip for skip in self.skipped if skip.row < end))

    @property
    def texts(self) -> list[str]:
        return [document.text for document in self.documents]

    @property
    def has_titles(self) -> bool:
        return any(document.title is not None for document in self.documents)

    @property
    def skipped_reasons(self) -> dict[str, int]:
        return dict(Counter(skip.reason for skip in self.skipped))

    @property
    def fingerprint(self) -> str:
        """SHA-256 of the texts and titles, in order."""
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(json.dumps([document.text, document.title]).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.documents)

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Document | Self:
        if isinstance(index, slice):
            return self._of(self.documents[index])
        return self.documents[index]

    def __repr__(self) -> str:
        return f"<Corpus of {counted(len(self), 'document')}, {len(self.skipped):,} skipped>"


Texts = Corpus | Iterable[str]


def as_corpus(texts: Texts) -> Corpus:
    return texts if isinstance(texts, Corpus) else Corpus(texts)


def _listed(values: Iterable[Any], name: str) -> list[Any]:
    # Each of these is iterable, but over characters or column names.
    if isinstance(values, str | bytes | os.PathLike | Mapping | pd.DataFrame):
        raise InputError(
            f"The {name} must be a list or column of strings, not a {type(values).__name__}. "
            "To read a file, use Corpus.read."
        )
    return list(values)
