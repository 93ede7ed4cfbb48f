"""A folder whose contents change all at once or not at all.

Each save goes to a new subfolder. Replacing the index, which names it, is the one step that counts.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ppl_models.errors import InputError

INDEX = "run.json"
METRICS = "metrics.jsonl"
NEW_METRICS = "metrics.new.jsonl"
TRACKED = "tracked"
_LOCK = ".lock"
_SNAPSHOT = re.compile("snapshot-[0-9a-f]{8}")


@contextmanager
def claim(folder: Path, *, replace: bool) -> Iterator[None]:
    """Be the folder's only writer. It must be new or empty, or with `replace` hold a run."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run is a folder. Choose another --out.")
    if folder.is_dir() and not (folder / INDEX).exists():
        # What a training leaves if it is killed before its first save:
        own = (_LOCK, METRICS, TRACKED) if (folder / _LOCK).exists() else ()
        if any(f.name not in own and not _SNAPSHOT.fullmatch(f.name) for f in folder.iterdir()):
            raise InputError(f"{folder} holds files that are not a run's. Choose another --out.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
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
            shutil.rmtree(folder)  # a mistake was found before anything was written


def commit(folder: Path, index: dict[str, Any], write: Callable[[Path], None]) -> None:
    """Have `write` fill a new snapshot, make it the current one, and delete the others."""
    snapshot = folder / f"snapshot-{uuid.uuid4().hex[:8]}"
    snapshot.mkdir()
    try:
        write(snapshot)
        (snapshot / INDEX).write_text(json.dumps({**index, "snapshot": snapshot.name}, indent=2))
        for path in filter(Path.is_file, snapshot.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(snapshot, ignore_errors=True)
        raise
    (snapshot / INDEX).replace(folder / INDEX)
    for old in folder.iterdir():
        if old != snapshot and _SNAPSHOT.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)
