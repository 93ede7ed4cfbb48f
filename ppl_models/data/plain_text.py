"""Records from a .txt file, and from a folder of such files."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ppl_models.data.config import ReadConfig
from ppl_models.data.headers import find_column
from ppl_models.data.sources import MOST_CHARACTERS, Record, extension, lines, opened, too_large
from ppl_models.data.tables import HEAD, delimited, separator_of_data, table_records
from ppl_models.errors import InputError

# What a line looks like if it is a table's row, by the separator. A comma in prose has a space.
_LABEL = r"[^\W\u2e80-\uffff][\w.+-]{0,39}|[-+][\d.]{1,39}"  # CJK prose has no space after a comma
_ROWS = {
    "\t": re.compile(r"\S.*\t\s*\S"),
    **{
        mark: re.compile(
            rf"""(?:{_LABEL}|"[^"]*") ?{mark}(?!\d{{3}}\b)\S"""  # a label first
            rf"|.*{mark}(?!\d{{3}}$)(?:{_LABEL})(?<!\.)$"  # or last
        )
        for mark in ",;"
    },
    "|": re.compile(rf"(?:{_LABEL}) ?\||.*\|\|\||.*\|(?:{_LABEL})$"),
}
_JSON = re.compile(r'\{\s*".*\}$')
_FASTTEXT = re.compile(r"((?:__label__\S+\s+)+)(.*)")
_ABOUT_THE_FOLDER = re.compile(r"read_?me|licen[cs]e|copying", re.IGNORECASE)


def text_file(path: Path, reading: ReadConfig) -> Iterator[Record]:
    """A document on each line, unless the lines are a table's rows."""
    numbered = ((n, line) for n, line in enumerate(lines(path, reading), 1) if line.strip())
    head = [line.strip() for line in islice(filter(str.strip, lines(path, reading)), HEAD)]
    labelled = _most(_FASTTEXT, head)
    separator = reading.separator or next((s for s in _ROWS if _most(_ROWS[s], head)), None)
    if _most(_JSON, head) and not reading.whole_lines:
        raise InputError(f"{path} looks like JSON lines. Name it .jsonl, or pass --whole-lines.")
    if reading.no_header and not (separator or labelled):
        separator = separator_of_data(head, "") if len(head) > 1 else None
    asks_for_a_column = reading.text_field.isdecimal() and int(reading.text_field) > 1
    if asks_for_a_column and not (separator or labelled or reading.whole_lines):
        raise InputError(f"{path} shows no columns. Pass --separator and --no-header.")
    if reading.whole_lines or not (separator or labelled):
        return (Record(f"{path}, line {n}", {reading.text_field: line}) for n, line in numbered)
    if labelled and reading.no_header:
        pairs = ((f"{path}, line {n}", _label_and_text(line)) for n, line in numbered)
        return table_records(pairs, reading)
    rows = (line.split(separator) for line in head[:3])
    has_header = not reading.text_field.isdecimal() and any(
        find_column(reading.text_field, row) for row in rows
    )
    if not (reading.no_header or (has_header and not labelled)):
        kind = "a label" if labelled else "a tab" if separator == "\t" else f'a "{separator}"'
        raise InputError(
            f"{path} looks like a table, since its lines have {kind}: {head[0][:60]!r}. To read "
            "one column, pass --no-header, or --text-field with its name if the first line is a "
            "header. To read each line as one text, pass --whole-lines."
        )
    # Such files seldom quote their cells, and their texts often begin with a quote mark.
    no_quotes = reading.no_quotes or (reading.no_header and separator == "\t")
    changes = {"separator": separator, "no_quotes": no_quotes}
    return delimited(path, reading.model_copy(update=changes))


def _most(pattern: re.Pattern[str], head: list[str]) -> bool:
    return sum(bool(pattern.match(line)) for line in head) > 0.7 * len(head)


def _label_and_text(line: str) -> list[str]:
    found = _FASTTEXT.match(line.lstrip())
    return [found[1].strip(), found[2]] if found else ["", line]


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
            f"{path} has no documents: those are its files that end in .txt or have no "
            f"extension{has}. Name a file in it instead."
        )
    for name in sorted(reasons, key=lambda name: bool(reasons[name])):
        if reason := reasons[name]:
            yield Record(str(path / name), {}, reason)
            continue
        parts, size = [], 0
        for line in lines(path / name, reading):
            parts.append(line)
            if (size := size + len(line)) > MOST_CHARACTERS:
                raise too_large(path / name)
        cells = {"file": name.as_posix(), reading.text_field: "".join(parts)}
        yield Record(str(path / name), cells)


def _reason_to_skip(file: Path) -> str | None:
    if not file.is_file():
        return "a link to a folder, or another thing that is not a file"
    if _ABOUT_THE_FOLDER.fullmatch(file.name.partition(".")[0]):
        return "a README or licence"
    suffix = extension(file)
    is_text = suffix in ("", ".", ".txt") or suffix[1:].isdecimal()  # as in "post.17"
    if is_text and suffix != ".txt":
        with opened(file) as content:
            if b"\0\0\0\0" in content.read(4096):  # which no text has, in any encoding
                return "not text"
    return None if is_text else f"ending in {suffix}, not .txt"
