"""The demo's corpus: paragraphs of the reference and the docstrings that every Python ships."""

import ast
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd

from ppl_models.data.corpus import Corpus

REFERENCE, LIBRARY = "language reference", "library"
_LEAST_WORDS, _MOST_WORDS = 20, 120
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_PROSE = re.compile(r">>>|[=|{}<>]|--")


def python_docs() -> Corpus:
    """Each distinct paragraph of prose, with its `source`."""
    sources: dict[str, str] = {}
    for source, pages in ((REFERENCE, topics.values()), (LIBRARY, _docstrings())):
        for paragraph in (each for page in pages for each in re.split(r"\n\s*\n", page)):
            words = paragraph.split()
            text = " ".join(words)
            is_prose = text[:1].isupper() and text.endswith(".") and not _NOT_PROSE.search(text)
            if is_prose and _LEAST_WORDS <= len(words) <= _MOST_WORDS:
                sources.setdefault(text, source)
    return Corpus.from_pandas(pd.DataFrame({"text": [*sources], "source": [*sources.values()]}))


def _docstrings() -> Iterator[str]:
    """The files are parsed, not imported, so none of their code runs."""
    root = Path(sysconfig.get_path("stdlib"))
    for part in sorted(root.iterdir()):
        files = [] if part.name in _NOT_LIBRARY else [part, *sorted(part.rglob("*.py"))]
        for file in files:
            if file.suffix == ".py" and _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts):
                nodes = ast.walk(ast.parse(file.read_bytes()))
                yield from (ast.get_docstring(n) or "" for n in nodes if isinstance(n, _DOCUMENTED))
