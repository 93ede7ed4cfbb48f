"""A prepared corpus: documents with their tokens, in one HDF5 file. docs/formats.md has it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from ppl_models.data.document import Document, Encoding, Skip
from ppl_models.data.files import writing
from ppl_models.data.options import Reading
from ppl_models.errors import InputError, first_line

KIND = "ppl-models corpus"
FORMAT = 1


def is_prepared(path: Path) -> bool:
    return path.is_file() and h5py.is_hdf5(path)


def write_prepared(
    path: Path, parts: Mapping[str, Sequence[Document]], skipped: Sequence[Skip], tokenizer: str
) -> None:
    """Store documents with their encodings under the tokenizer of that fingerprint."""
    labelled = [(document, name) for name, part in parts.items() for document in part]
    documents, labels = zip(*sorted(labelled, key=lambda pair: pair[0].row), strict=True)
    with writing(path) as partial, h5py.File(partial, "w") as file:
        file.attrs.update(kind=KIND, format=FORMAT, tokenizer=tokenizer, parts=list(parts))
        file["row"] = [document.row for document in documents]
        file["part"] = np.array([list(parts).index(label) for label in labels], dtype=np.uint8)
        _write_json(file, "skipped", skipped)
        _write_json(file, "documents", [(d.text, d.title, d.fields) for d in documents])
        encodings = [document.encodings[tokenizer] for document in documents]
        for name, arrays in zip(Encoding._fields, zip(*encodings, strict=True), strict=True):
            file[f"{name}/values"] = np.concatenate(arrays)
            file[f"{name}/ends"] = np.cumsum([len(array) for array in arrays])


def part_names(path: Path) -> list[str]:
    """The parts that `prepare --split` made. Any other DATA has none."""
    if not is_prepared(path):
        return []
    with _explained(path), h5py.File(path) as file:
        is_corpus = str(file.attrs.get("kind")) == KIND
        return [name for name in file.attrs["parts"] if name != "all"] if is_corpus else []


def read_prepared(path: Path, reading: Reading) -> tuple[list[Document], list[Skip]]:
    with _open(path) as file:
        parts, labels = list(file.attrs["parts"]), file["part"][:]
        tokenizer = file.attrs["tokenizer"]
        columns = [
            np.split(file[f"{name}/values"][:], file[f"{name}/ends"][:-1])
            for name in Encoding._fields
        ]
        skipped = [Skip(*json.loads(line)) for line in file["skipped"][:]]
        documents = []
        for line, row, *arrays in zip(file["documents"][:], file["row"][:], *columns, strict=True):
            text, title, fields = json.loads(line)
            documents.append(Document(text, title, fields, int(row)))
            documents[-1].encodings[tokenizer] = Encoding(*arrays)
    if reading.title_field and documents[0].title is None:
        raise InputError(f"{path} has no titles. Prepare it again with --title-field.")
    if reading.part in (None, "all"):
        return documents, skipped
    if reading.part not in parts:
        raise InputError(f'{path} has no part "{reading.part}" (it has: {", ".join(parts)}).')
    return [documents[index] for index in np.flatnonzero(labels == parts.index(reading.part))], []


def _write_json(file: h5py.File, name: str, items: Sequence[object]) -> None:
    lines = [json.dumps(item, default=str) for item in items]
    file.create_dataset(name, data=np.array(lines, dtype=object), dtype=h5py.string_dtype())


@contextmanager
def _open(path: Path) -> Iterator[h5py.File]:
    with _explained(path), h5py.File(path) as file:
        if str(file.attrs.get("kind")) != KIND:
            raise InputError(f"{path} is an HDF5 file, but not one that `prepare` wrote.")
        if file.attrs["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer ppl-models. Upgrade to read it.")
        yield file


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Make it again.") from error
