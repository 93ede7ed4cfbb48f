"""A section of the report, and the page that holds them."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from ppl_models.analysis.corpus_map import CorpusMap
from ppl_models.errors import InputError
from ppl_models.progress import progress_bar
from ppl_models.run.views import Shown, render


@dataclass
class Section:
    title: str
    result: Shown | None = None
    note: str = ""
    plots: dict[str, str] = field(default_factory=dict)  # each PNG in base 64, by its description
    texts: Sequence[tuple[str, str, bool]] = ()  # a label, a text, and whether it is generated
    data: dict[str, pd.DataFrame] = field(default_factory=dict)  # for the caller, by name
    map: CorpusMap | None = None

    def draw(self, description: str, plot: Callable[..., object], *given: Any) -> None:
        figure, file = Figure(figsize=(4.8, 3.3), layout="constrained"), io.BytesIO()
        plot(*given, ax=figure.subplots())
        figure.savefig(file, format="png", dpi=150)
        self.plots[description] = base64.b64encode(file.getvalue()).decode()


class Part(NamedTuple):
    title: str
    about: str
    sections: list[Section]


class Verdicts(dict[str, str]):
    """By their questions. `tables` has the DataFrames of what the corpus holds, by name."""

    def __init__(self, parts: Sequence[Part] = ()) -> None:
        sections = [section for part in parts for section in part.sections]
        results = (each.result for each in sections if each.result is not None)
        super().__init__({each.title: each.verdict for each in results if each.verdict})
        self.tables = {
            name: pd.concat([e.data[name] for e in sections if name in e.data], ignore_index=True)
            for name in dict.fromkeys(name for each in sections for name in each.data)
        }


def page(title: str, parts: Sequence[Part]) -> str:
    return render("report.html", title=title, parts=parts)


@contextmanager
def gathering(progress: bool) -> Iterator[Callable[[Iterator[Section]], list[Section]]]:
    """Yields a function that computes sections, and shows how far it has come."""

    def gather(sections: Iterator[Section]) -> list[Section]:
        found = []
        for section in sections:
            found.append(section)
            bar.update()
        return found

    layout = "writing the report: {n} sections done [{elapsed}]"
    with warnings.catch_warnings(), progress_bar(bar_format=layout, disable=not progress) as bar:
        warnings.filterwarnings("ignore", module="(matplotlib|nltk|numpy|pandas|scipy|sklearn)")
        warnings.filterwarnings("ignore", "Glyph .* missing|.*does not support .* natively")
        yield gather


def not_measured(title: str, reason: object) -> Section:
    return Section(title, note=f"Not measured. {reason}")


def if_possible(title: str, compute: Callable[[], Shown]) -> Section:
    """If the data or the guide does not allow it, the section says so."""
    try:
        return Section(title, compute())
    except InputError as reason:
        return not_measured(title, reason)


def of_a_sample(taken: int, size: int, noun: str = "documents") -> str:
    """A sentence to end a note with, if not all were taken."""
    return f" This section takes a random {taken:,} of the {size:,} {noun}." if taken < size else ""
