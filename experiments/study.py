"""What all experiments share: their data, their size, and steps that are done only once."""

import functools
import hashlib
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import ppl_models as ppl

ROOT = Path(__file__).parents[1]
CODE = ("ppl_models", "guides", "experiments/*.py")

T = TypeVar("T")
Rows = list[dict[str, str]]  # a table: each row's cells, by their columns' headings


class Stopwatch:
    def __init__(self) -> None:
        self.last = time.monotonic()

    def lap(self) -> float:
        """The seconds since the last lap."""
        before, self.last = self.last, time.monotonic()
        return self.last - before


@dataclass(frozen=True)
class Study:
    """The making of one table. `seconds` has the time of each step that it has used."""

    data: Path
    work: Path
    size: Literal["trial", "cpu", "paper"]
    seconds: dict[str, float] = field(default_factory=dict)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def sized(self, cpu: T, *, trial: T, paper: T | None = None) -> T:
        """The manual has the size `cpu`. A trial only shows that the code runs."""
        return {"cpu": cpu, "trial": trial, "paper": cpu if paper is None else paper}[self.size]

    def fit(self, name: str, model: Any, guide: Any, train: Any, **settings: Any) -> Path:
        """Train into a folder of this name, from its last checkpoint if it has one."""
        folder = self.work / name
        ppl.fit(model, guide, train, out=folder, resume=folder.exists(), **settings)
        return folder


def kept(step: Callable[..., T]) -> Callable[..., T]:
    """Keep a step's result in the study's folder, under the arguments that follow the study."""

    @functools.wraps(step)
    def once(study: Study, *arguments: Any) -> T:
        name = f"{step.__module__}.{step.__name__}{arguments}"
        file = study.work / f"{step.__name__}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        if not file.exists():
            print(f"Computing {name}", file=sys.stderr, flush=True)
            study.work.mkdir(parents=True, exist_ok=True)
            inner = replace(study, seconds={})
            result = step(inner, *arguments)
            inner.seconds[name] = study.stopwatch.lap()
            partial = file.with_suffix(".partial")
            partial.write_bytes(pickle.dumps((result, inner.seconds)))
            partial.replace(file)
        result, seconds = pickle.loads(file.read_bytes())
        study.seconds.update(seconds)
        return result

    return once


def current_commit() -> str:
    """The last one that changed the code, and a mark of any changes since."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words, "--", *CODE], cwd=ROOT, text=True).strip()

    commit, changes = git("log", "-1", "--format=%h"), git("diff", "HEAD")
    return f"{commit}+{hashlib.sha256(changes.encode()).hexdigest()[:6]}" if changes else commit
