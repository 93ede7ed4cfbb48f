"""Write a file, perhaps a piece at a time, so that it appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from ppl_models.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields the path to write to, which takes `path`'s place if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_rows(file: h5py.File, name: str, new: np.ndarray, chunk: int | None = None) -> None:
    if name not in file:
        inner = new.shape[1:]
        chunks = True if chunk is None else (chunk, *inner)
        file.create_dataset(name, (0, *inner), new.dtype, maxshape=(None, *inner), chunks=chunks)
    before = len(file[name])
    file[name].resize(before + len(new), axis=0)
    file[name][before:] = new


def free_path(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Call it before the work."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. To replace it, pass --overwrite, or overwrite=True.")
    return path
