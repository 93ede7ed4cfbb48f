"""Records from a folder of text and Markdown files."""

import re
from collections.abc import Iterator
from pathlib import Path

from ppl_models.data.config import ReadConfig
from ppl_models.data.front_matter import split_front_matter
from ppl_models.data.sources import (
    MOST_CHARACTERS,
    NoColumns,
    Record,
    extension,
    lines,
    opened,
    too_large,
)
from ppl_models.errors import InputError

_MARKDOWN = (".md", ".markdown")
_TEXT = (".txt", *_MARKDOWN)
_ABOUT_THE_FOLDER = re.compile(r"read_?me|licen[cs]e|copying", re.IGNORECASE)


def folder(path: Path, reading: ReadConfig) -> Iterator[Record]:
    """A document in each text file. Every other file that is not hidden is counted as skipped."""
    names = sorted(each.relative_to(path) for each in path.rglob("*"))
    reasons = {
        name: _reason_to_skip(path / name)
        for name in names
        if not any(part.startswith(".") for part in name.parts)
        and ((path / name).is_symlink() or not (path / name).is_dir())
    }
    if all(reasons.values()):
        has = f" (it has: {', '.join(map(str, reasons))[:200]})" if reasons else ""
        raise InputError(
            f"{path} has no documents: those are its files that end in {', '.join(_TEXT)} or have "
            f"no extension, other than a README or licence{has}. To read a table, name its file. "
            "Save other texts as .txt."
        )
    if reading.names_a_column:
        raise NoColumns(path, reading.text_field, "each of its files is one text")
    for name in sorted(reasons, key=lambda name: bool(reasons[name])):
        if reason := reasons[name]:
            yield Record(str(path / name), {}, reason)
        else:
            yield _record(path, name, reading)


def has_a_documents_name(file: Path) -> bool:
    suffix = extension(file)
    return suffix in ("", ".", *_TEXT) or suffix[1:].isdecimal()  # as in "post.17"


def _record(path: Path, name: Path, reading: ReadConfig) -> Record:
    file = path / name
    parts, size = [], 0
    for line in lines(file, reading):
        parts.append(line)
        if (size := size + len(line)) > MOST_CHARACTERS:
            raise too_large(file)
    text = "".join(parts)
    fields, text = split_front_matter(file, text) if extension(file) in _MARKDOWN else ({}, text)
    cells = {"file": name.as_posix(), reading.text_field: text}
    others = {f"{key} (front matter)" if key in cells else key: v for key, v in fields.items()}
    return Record(str(file), cells | others)


def _reason_to_skip(file: Path) -> str | None:
    if not file.is_file():
        return "a link to a folder, or another thing that is not a file"
    if _ABOUT_THE_FOLDER.fullmatch(file.name.partition(".")[0]):
        return "a README or licence"
    if not has_a_documents_name(file):
        return f"ending in {extension(file)}, not .txt or .md"
    if extension(file) not in _TEXT:
        with opened(file) as content:
            if b"\0\0\0\0" in content.read(4096):  # which no text has, in any encoding
                return "not text"
    return None
