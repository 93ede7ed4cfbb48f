"""Matrices in .npy and HDF5 files, read a few rows at a time. Ours are in the manual."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ppl_models.data.files import OutputFile, append_rows
from ppl_models.errors import InputError, first_line

KIND = "ppl-models states"
FORMAT = 1
_CHUNK_ROWS = 64


@dataclass(frozen=True)
class StoredMatrix:
    """It keeps no open file, so that a loader's workers can each open their own."""

    path: Path
    dataset: str | None = None  # None in a .npy file

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with _explained(self.path):
            if self.dataset is None:
                yield np.lib.format.open_memmap(self.path, "r")
            else:
                with h5py.File(self.path) as file:
                    yield file[self.dataset]

    def __str__(self) -> str:
        return str(self.path) + (f' ("{self.dataset}")' if self.dataset is not None else "")


def find_matrices(
    path: Path, dataset: str | None, condition: str | None
) -> tuple[StoredMatrix, StoredMatrix | None]:
    """`condition` is a dataset of the same file, or else another file."""
    names, is_ours = _contents(path)
    if is_ours and dataset is None:
        dataset, condition = "x", condition or ("condition" if "condition" in names else None)
    if condition is None:
        return _choose(path, names, dataset), None
    if (inside := condition.lstrip("/")) in names:
        others = [name for name in names if name != inside]
        return _choose(path, others, dataset), StoredMatrix(path, inside)
    if not (other := Path(condition).expanduser()).is_file():
        raise InputError(f'The condition "{condition}" is neither a matrix in {path} nor a file.')
    return _choose(path, names, dataset), _choose(other, _contents(other)[0], None)


def _contents(path: Path) -> tuple[list[str], bool]:
    """The names of an HDF5 file's matrices, and whether `record_states` wrote it."""
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty: it has no vectors.")
    if path.suffix.lower() == ".npy":
        return [], False
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is neither a .npy nor an HDF5 file.")
    names: list[str] = []
    with _explained(path), h5py.File(path) as file:
        is_ours = str(file.attrs.get("kind")) == KIND
        if is_ours and file.attrs["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer ppl-models. Upgrade to read it.")
        file.visititems(
            lambda name, it: names.append(name) if getattr(it, "ndim", 0) == 2 else None
        )
    if not names:
        raise InputError(f"{path} holds no matrix: no dataset has two dimensions.")
    return names, is_ours


def _choose(path: Path, names: list[str], dataset: str | None) -> StoredMatrix:
    if dataset is None and len(names) <= 1:
        return StoredMatrix(path, *names)
    if dataset is not None and dataset.lstrip("/") in names:
        return StoredMatrix(path, dataset.lstrip("/"))
    if not names:
        raise InputError(f"{path} holds one matrix with no name, so it takes no dataset.")
    problem = "has several matrices" if dataset is None else f'has no matrix "{dataset}"'
    raise InputError(f"{path} {problem}. Pass --dataset with one of: {', '.join(names)[:300]}.")


@contextmanager
def writing_states(out: OutputFile) -> Iterator[Callable[[Any], None]]:
    """Yields a function that appends rows. The file appears whole, or not at all."""
    with out.writing_hdf5() as file:
        file.attrs.update(kind=KIND, format=FORMAT)

        def append(rows: Any) -> None:
            for name, new in (("x", rows.x), ("condition", rows.condition)):
                if new is not None:
                    append_rows(file, name, new.cpu().float().numpy(), _CHUNK_ROWS)

        yield append


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read a matrix from {path}: {first_line(error)}") from error
