"""Results as text for a terminal."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def table(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


def records(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame's rows for JSON. NaN becomes null."""
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def printable(text: str) -> str:
    """A model can write control characters, which a terminal would obey: show them instead."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def numbered(texts: Sequence[str], labels: Sequence[object] | None = None) -> str:
    shown = map(printable, texts)
    labels = labels or range(1, len(texts) + 1)
    return "\n\n".join(f"[{label}] {text}" for label, text in zip(labels, shown, strict=True))


def verdicts(by_question: Mapping[str, str]) -> str:
    each = (printable(f"{question} {answer}") for question, answer in by_question.items())
    return "\n\n".join(textwrap.fill(text, 100) for text in each)
