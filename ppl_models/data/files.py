"""The one way to write a file: it never harms an input, and appears whole or not at all."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from ppl_models.data.folders import has_a_documents_name
from ppl_models.errors import InputError, first_line

PathLike = str | os.PathLike[str]

# HDF5 and Rust libraries give the system's error number only inside their message.
_ERROR_NUMBER = re.compile(r"(?:errno = |os error )(\d+)")


class OutputFile:
    """A file that is to be written. Make it before the work, since that checks the path.

    Args:
        path: `~` is expanded. If it is a link, the file that it leads to is written.
        overwrite: Whether an existing file may be replaced.
        inputs: The files and folders that the work reads. None of them is ever replaced.
    """

    def __init__(self, path: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
        self.path, self.overwrite = Path(path).expanduser(), overwrite
        self._target = Path(os.path.realpath(self.path))
        refuse_inputs(self.path, inputs := list(inputs))
        folders = (Path(os.path.realpath(Path(each).expanduser())) for each in inputs)
        if has_a_documents_name(self.path) and {*folders} & {*self._target.parents}:
            raise InputError(
                f"{self.path} would become one of its input's documents. Choose another --out."
            )
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder. Name a file.")
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.path} is a device or a pipe. Name an ordinary file.")
        self._require_free()
        folder = next(each for each in self._target.parents if each.exists())
        if not folder.is_dir():
            raise InputError(f"Cannot write {self.path}: {folder} is a file, not a folder.")
        for each in filter(Path.exists, (folder, self._target)):
            if not os.access(each, os.W_OK):
                raise InputError(f"Cannot write {self.path}: {each} is read-only.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary path, which takes the file's place if the block ends well."""
        # It ends as the real name does, since libraries choose a format by the suffix.
        partial = self._target.with_name(f".{uuid.uuid4().hex[:8]}.{self.path.name[-60:]}")
        try:
            with explaining_write_errors(self.path):
                self._target.parent.mkdir(parents=True, exist_ok=True)
                yield partial
                flush_to_disk(partial)
                self._require_free()  # another process may have written it meanwhile
                with suppress(FileNotFoundError):
                    shutil.copymode(self._target, partial)
                partial.replace(self._target)
        finally:
            with suppress(OSError):
                partial.unlink()

    @contextmanager
    def writing_hdf5(self) -> Iterator[h5py.File]:
        # With a cache of chunks, HDF5 crashes the process when the disk is full.
        with self.writing() as partial, h5py.File(partial, "w", rdcc_nbytes=0) as file:
            yield file

    def write_text(self, text: str) -> None:
        with self.writing() as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")

    def _require_free(self) -> None:
        if self._target.exists() and not self.overwrite:
            raise InputError(
                f"{self.path} exists. To replace it, pass --overwrite, or overwrite=True."
            )


def refuse_inputs(path: Path, inputs: Iterable[PathLike]) -> None:
    """Raise if replacing `path` would replace one of `inputs`, or a file in one of them."""
    if not path.exists():
        return
    for given in filter(os.path.exists, map(os.path.expanduser, inputs)):
        if _is_within(path, Path(given)) or _is_within(Path(given), path):
            what = "" if path.samefile(given) else f" ({given})"
            raise InputError(
                f"Writing {path} would destroy an input of this command{what}. "
                "Choose another --out."
            )


def _is_within(path: Path, other: Path) -> bool:
    return any(map(other.samefile, (path, *path.resolve().parents, *path.parents[:1])))


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Whatever a library raises when the system refuses a write becomes one plain OSError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        found = _ERROR_NUMBER.search(str(error))
        if not (found or isinstance(error, OSError)):
            raise
        number = int(found[1]) if found else getattr(error, "errno", None)
        reason = os.strerror(number) if number else first_line(error)
        raise OSError(f"Cannot write {path}: {reason}.") from error


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def append_rows(file: h5py.File, name: str, new: np.ndarray, chunk: int | None = None) -> None:
    if name not in file:
        inner = new.shape[1:]
        chunks = True if chunk is None else (chunk, *inner)
        file.create_dataset(name, (0, *inner), new.dtype, maxshape=(None, *inner), chunks=chunks)
    before = len(file[name])
    file[name].resize(before + len(new), axis=0)
    file[name][before:] = new
