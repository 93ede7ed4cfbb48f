"""The demo's corpus: paragraphs of the reference and the docstrings that every Python ships."""

import ast
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from ppl_models.data.corpus import Corpus

_LEAST_WORDS = 20
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_docs() -> Corpus:
    """Each distinct paragraph of prose."""
    texts: dict[str, None] = {}
    for page in (*topics.values(), *_docstrings()):
        for paragraph in re.split(r"\n\s*\n", page):
            words = paragraph.split()
            text = " ".join(words)
            is_prose = text[:1].isupper() and text.endswith(".") and ">>>" not in text
            if is_prose and len(words) >= _LEAST_WORDS:
                texts[text] = None
    return Corpus(list(texts))


def _docstrings() -> Iterator[str]:
    """The files are parsed, not imported, so none of their code runs."""
    root = Path(sysconfig.get_path("stdlib"))
    for part in sorted(root.iterdir()):
        files = [] if part.name in _NOT_LIBRARY else [part, *sorted(part.rglob("*.py"))]
        for file in files:
            if file.suffix == ".py" and _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts):
                nodes = ast.walk(ast.parse(file.read_bytes()))
                yield from (ast.get_docstring(n) or "" for n in nodes if isinstance(n, _DOCUMENTED))
