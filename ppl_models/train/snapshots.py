"""A folder whose contents change all at once or not at all.

Each save goes to a new subfolder. Replacing the index, which names it, is the one step that counts.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ppl_models.data.files import PathLike, explaining_write_errors, flush_to_disk, refuse_inputs
from ppl_models.errors import InputError

INDEX = "run.json"
METRICS = "metrics.jsonl"
NEW_METRICS = "metrics.new.jsonl"
TRACKED = "tracked"
_LOCK = ".lock"
_SNAPSHOT = re.compile("snapshot-[0-9a-f]{8}")


def is_run(folder: Path) -> bool:
    """Other programs write a run.json too. A damaged one of ours is known by its snapshot."""
    if not (folder / INDEX).is_file():
        return False
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if _SNAPSHOT.fullmatch(json.loads((folder / INDEX).read_bytes())["snapshot"]):
            return True
    return any(_SNAPSHOT.fullmatch(each.name) for each in folder.iterdir())


def files_of_run(folder: PathLike | None) -> list[Path]:
    """What belongs to the run. Its folder may also hold the user's files, such as a report."""
    if folder is None or not is_run(path := Path(folder).expanduser()):
        return []
    own = (INDEX, METRICS, NEW_METRICS, TRACKED, _LOCK)
    return [each for each in path.iterdir() if each.name in own or _SNAPSHOT.fullmatch(each.name)]


@contextmanager
def claim(folder: Path, *, replace: bool, inputs: Iterable[PathLike] = ()) -> Iterator[None]:
    """Be the folder's only writer. It must be new or empty, or with `replace` hold a run.

    Neither may it hold, as a part of that run, any of the `inputs` of the work.
    """
    if folder.is_symlink() and Path(os.path.realpath(folder)).is_symlink():
        raise InputError(f"{folder} is a link that leads back to itself. Choose another --out.")
    # A folder of documents may well hold the run's folder, whose files are not among them.
    inputs = [each for each in inputs if not folder.resolve().is_relative_to(Path(each).resolve())]
    for part in files_of_run(folder):
        refuse_inputs(part, inputs)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run is a folder. Choose another --out.")
    if folder.is_dir() and not is_run(folder):
        # What a training leaves if it is killed before its first save:
        own = (_LOCK, METRICS, TRACKED) if (folder / _LOCK).exists() else ()
        if any(f.name not in own and not _SNAPSHOT.fullmatch(f.name) for f in folder.iterdir()):
            raise InputError(f"{folder} holds files that are not a run's. Choose another --out.")
    is_new = not folder.exists()
    with explaining_write_errors(folder):
        folder.resolve().mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another training is writing to {folder}.") from None
    try:
        with lock:
            if (folder / INDEX).exists() and not replace:
                raise InputError(
                    f"{folder} holds a run already. Pass --overwrite to replace it, --resume to "
                    "train it further, or another --out."
                )
            yield
    finally:
        if is_new and {file.name for file in folder.iterdir()} <= {_LOCK}:
            shutil.rmtree(folder.resolve())  # a mistake was found before anything was written


def commit(folder: Path, index: dict[str, Any], write: Callable[[Path], None]) -> None:
    """Have `write` fill a new snapshot, make it the current one, and delete the others."""
    snapshot = folder / f"snapshot-{uuid.uuid4().hex[:8]}"
    try:
        with explaining_write_errors(folder):
            snapshot.mkdir()
            write(snapshot)
            named = {**index, "snapshot": snapshot.name}
            (snapshot / INDEX).write_text(json.dumps(named, indent=2), encoding="utf-8")
            for path in filter(Path.is_file, snapshot.rglob("*")):
                flush_to_disk(path)
    except BaseException:
        shutil.rmtree(snapshot, ignore_errors=True)
        raise
    (snapshot / INDEX).replace(folder / INDEX)
    for old in folder.iterdir():
        if old != snapshot and _SNAPSHOT.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)
