"""The demo's corpus: paragraphs from the docstrings of Python and of packages that we require."""

import re
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from ppl_models.data.corpus import Corpus

PACKAGES = ("matplotlib", "pandas", "scipy", "sklearn")
_LEAST_WORDS, _MOST_WORDS = 15, 80
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
_DOCSTRING = re.compile(r':\n\s+r?"""(.*?)"""', re.DOTALL)
_MARKUP = re.compile(r":[\w:]+:(?=`)|[`*~]")
_PROSE = re.compile(r"[A-Z][a-z ][A-Za-z0-9 ,.;'()-]*[a-z]\.")


def python_docs() -> Corpus:
    """Each distinct paragraph of plain prose, with its `package`."""
    roots = {"python": sysconfig.get_path("stdlib")}
    for name in PACKAGES:
        roots[name] = next(iter(getattr(find_spec(name), "submodule_search_locations", ())))
    packages: dict[str, str] = {}
    for name, root in roots.items():
        for text in _paragraphs(Path(root)):
            packages.setdefault(text, name)
    return Corpus.from_pandas(pd.DataFrame({"text": [*packages], "package": [*packages.values()]}))


def _paragraphs(root: Path) -> Iterator[str]:
    """The files are read, and not imported, so none of their code runs."""
    for part in sorted(root.iterdir()):
        files = [] if part.name in _NOT_LIBRARY else [part, *sorted(part.rglob("*.py"))]
        for file in files:
            if file.suffix == ".py" and _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts):
                docstrings = _DOCSTRING.findall(file.read_text("utf-8", errors="replace"))
                # A parameter's description begins on the line after its name and type.
                parts = re.split(r"\n\s*\n|\n.* : .*", "\n\n".join(docstrings))
                texts = (" ".join(_MARKUP.sub("", each).split()) for each in parts)
                yield from filter(_is_prose, texts)


def _is_prose(text: str) -> bool:
    return _LEAST_WORDS <= text.count(" ") + 1 <= _MOST_WORDS and bool(_PROSE.fullmatch(text))
