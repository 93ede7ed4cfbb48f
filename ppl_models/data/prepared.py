"""A prepared corpus: documents with their tokens, in one HDF5 file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ppl_models.data import migration
from ppl_models.data.config import ReadConfig, Splitter
from ppl_models.data.document import Document, Encoding, Origin, Piece, Skip, SkippedPiece
from ppl_models.data.files import append_rows
from ppl_models.data.headers import find_column
from ppl_models.data.joining import WHOLE
from ppl_models.data.sources import NoColumns
from ppl_models.errors import InputError, first_line

KIND = "ppl-models corpus"
FORMAT = 3
_BLOCK = 256  # documents
_NEAR = 16  # one read of this many documents is as quick as a read of each one that is wanted


def is_prepared(path: Path) -> bool:
    return path.is_file() and h5py.is_hdf5(path)


class PreparedWriter:
    """Stores documents with their encodings under `key`: a tokenizer's hash, and a splitter."""

    def __init__(self, file: h5py.File, key: tuple[str, Splitter]) -> None:
        self.file, self.key = file, key
        file.attrs.update(kind=KIND, format=FORMAT, tokenizer=key[0], splitter=key[1])

    def append(self, documents: Sequence[Document]) -> None:
        pieces = [document.piece or Piece(WHOLE, 0, "") for document in documents]
        append_rows(self.file, "row", np.array([document.row for document in documents]))
        self.file.attrs["columns"] = json.dumps(documents[0].origin.columns)
        append_rows(self.file, "source", np.array([piece.source for piece in pieces]))
        append_rows(self.file, "start", np.array([piece.start for piece in pieces]))
        lines = [
            (d.text, d.title, d.fields, d.breaks, piece.gap)
            for d, piece in zip(documents, pieces, strict=True)
        ]
        append_rows(self.file, "documents", _as_json(lines))
        encodings = [document.encodings[self.key] for document in documents]
        for name, arrays in zip(Encoding._fields, zip(*encodings, strict=True), strict=True):
            before = len(self.file.get(f"{name}/values", ()))
            append_rows(self.file, f"{name}/values", np.concatenate(arrays))
            append_rows(self.file, f"{name}/ends", before + np.cumsum([*map(len, arrays)]))

    def finish(self, parts: Mapping[str, np.ndarray], skipped: Sequence[Skip]) -> None:
        """`parts` has the places of each one's documents."""
        labels = np.zeros(len(self.file["row"]), dtype=np.uint8)
        for label, places in enumerate(parts.values()):
            labels[places] = label
        self.file.attrs["parts"] = list(parts)
        self.file["part"] = labels
        self.file["skipped"] = _as_json([(*e, isinstance(e, SkippedPiece)) for e in skipped])


class _Store:
    """The file stays open, so it is the same one even if another takes its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _explained(path):
            file = h5py.File(path)
            if str(file.attrs.get("kind")) != KIND:
                raise InputError(f"{path} is an HDF5 file, but not one that `prepare` wrote.")
            if file.attrs["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer ppl-models. Upgrade to read it.")
            attributes = migration.attributes_of(file)
            self.key = (attributes["tokenizer"], attributes["splitter"])
            self.origin = Origin(path.absolute(), json.loads(attributes["columns"]), self.key[1])
            self.parts, self.labels = list(attributes["parts"]), file["part"][:]
            self.rows, self.lines = file["row"][:], file["documents"]
            self.skipped = [_skip(*migration.skipped_entry(line)) for line in file["skipped"][:]]
            self.cut_from, self.starts = migration.sources_and_starts(file)
            self.edges = [np.append(0, file[f"{name}/ends"]) for name in Encoding._fields]
            tokens, *small = (file[f"{name}/values"] for name in Encoding._fields)
            self.values = [tokens, *(each[:] for each in small)]

    def read(self, places: np.ndarray) -> list[Document]:
        first, end = int(places.min()), int(places.max()) + 1
        if end - first > _NEAR * len(places):
            return [document for one in places[:, None] for document in self.read(one)]
        with _explained(self.path):
            lines, documents = self.lines[first:end], []
            columns = [
                (
                    values[edges[first] : edges[end]],
                    (edges[first : end + 1] - edges[first]).tolist(),
                )
                for values, edges in zip(self.values, self.edges, strict=True)
            ]
            for at in (places - first).tolist():
                documents.append(self._document(first + at, lines[at]))
                arrays = (values[edges[at] : edges[at + 1]].copy() for values, edges in columns)
                documents[-1].encodings[self.key] = Encoding(*arrays)
        return documents

    def _document(self, place: int, line: bytes) -> Document:
        text, title, fields, breaks, gap = migration.document_entry(line)
        row, source, start = (int(each[place]) for each in (self.rows, self.cut_from, self.starts))
        piece = None if source == WHOLE else Piece(source, start, gap)
        given = None if breaks is None else tuple(breaks)
        return Document(text, title, fields, row, given, self.origin, piece)

    @cached_property
    def digests(self) -> np.ndarray:
        every = StoredDocuments(self, np.arange(len(self.rows)))
        return np.fromiter((document.digest for document in every), np.int64)


def _skip(row: int, reason: str, is_piece: bool) -> Skip:
    return SkippedPiece(row, reason) if is_piece else Skip(row, reason)


class StoredDocuments(Sequence[Document]):
    """Some of a file's documents. Each is read when it is asked for, and is not kept."""

    def __init__(self, store: _Store, places: np.ndarray) -> None:
        self._store, self._places, self.key = store, places, store.key

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        """An array of indices, like a slice, gives another of these."""
        places = self._places[index]
        if places.ndim:
            return StoredDocuments(self._store, places)
        return self._store.read(places[None])[0]

    def __iter__(self) -> Iterator[Document]:
        for at in range(0, len(self), _BLOCK):
            yield from self._store.read(self._places[at : at + _BLOCK])

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot be pickled or copied."""
        return list, (list(self),)

    @property
    def rows(self) -> np.ndarray:
        return self._store.rows[self._places]

    @property
    def digests(self) -> np.ndarray:
        return self._store.digests[self._places]

    @property
    def cuts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each, its source's digest or else `WHOLE`, and its start there."""
        return self._store.cut_from[self._places], self._store.starts[self._places]

    @property
    def token_counts(self) -> np.ndarray:
        edges = self._store.edges[0]
        return edges[self._places + 1] - edges[self._places]


def part_names(path: Path) -> list[str]:
    """The parts that `prepare --split` made. Any other DATA has none."""
    path = path.expanduser()
    if not is_prepared(path):
        return []
    with _explained(path), h5py.File(path) as file:
        is_corpus = str(file.attrs.get("kind")) == KIND
        return [name for name in file.attrs["parts"] if name != "all"] if is_corpus else []


def read_prepared(path: Path, reading: ReadConfig) -> tuple[StoredDocuments, list[Skip]]:
    store = _Store(path)
    documents = StoredDocuments(store, np.arange(len(store.rows)))
    if reading.title_field and documents[0].title is None:
        raise InputError(f"{path} has no titles. Prepare it again with --title-field.")
    _require_columns(path, store.origin.columns, reading)
    if reading.part in (None, "all"):
        return documents, store.skipped
    if reading.part not in store.parts:
        raise InputError(f'{path} has no part "{reading.part}" (it has: {", ".join(store.parts)}).')
    return documents[store.labels == store.parts.index(reading.part)], []


def _require_columns(path: Path, columns: Mapping[str, Any], reading: ReadConfig) -> None:
    """Those that are named are the ones that it was prepared from, where the file says so."""
    text, title = columns.get("text_field"), columns.get("title_field")
    if text and reading.names_a_column and not find_column(reading.text_field, [text]):
        raise NoColumns(path, reading.text_field, f'its texts were prepared from "{text}"')
    if title and reading.title_field and not find_column(reading.title_field, [title]):
        raise InputError(
            f'{path} has no column "{reading.title_field}": its titles were prepared from '
            f'"{title}". To read those, leave out --title-field.'
        )


def _as_json(items: Sequence[object]) -> np.ndarray:
    return np.array([json.dumps(item, default=str) for item in items], dtype=h5py.string_dtype())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, IndexError, UnicodeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Make it again.") from error
