"""Records from a .txt file."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ppl_models.data.config import ReadConfig
from ppl_models.data.headers import find_column
from ppl_models.data.sources import MissingColumn, NoColumns, Record, lines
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


def text_file(path: Path, reading: ReadConfig) -> Iterator[Record]:
    """A document on each line, unless the lines are a table's rows."""
    numbered = ((n, line) for n, line in enumerate(lines(path, reading), 1) if line.strip())
    head = [line.strip() for line in islice(filter(str.strip, lines(path, reading)), HEAD)]
    if not head:
        return iter(())
    labelled = _most(_FASTTEXT, head)
    separator = reading.separator or next((s for s in _ROWS if _most(_ROWS[s], head)), None)
    if _most(_JSON, head) and not reading.whole_lines:
        raise InputError(f"{path} looks like JSON lines. Name it .jsonl, or pass --whole-lines.")
    if reading.no_header and not (separator or labelled):
        separator = separator_of_data(head, "") if len(head) > 1 else None
    elif reading.names_a_column and not (separator or labelled or reading.whole_lines):
        # The rows do not show a table, but a first line that has the column's name does.
        if find_column(reading.text_field, head[:1]):
            return table_records(((f"{path}, line {n}", [line]) for n, line in numbered), reading)
        separator = next((mark for mark in _ROWS if _is_header(head[0], mark, reading)), None)
    if reading.whole_lines or not (separator or labelled):
        if reading.names_a_column:
            raise _no_columns(path, head, reading)
        return (Record(f"{path}, line {n}", {reading.text_field: line}) for n, line in numbered)
    if labelled and reading.no_header:
        pairs = ((f"{path}, line {n}", _label_and_text(line)) for n, line in numbered)
        return table_records(pairs, reading)
    has_header = any(_is_header(line, separator, reading) for line in head[:3])
    if not (reading.no_header or (has_header and not labelled)):
        kind = "a label" if labelled else "a tab" if separator == "\t" else f'a "{separator}"'
        raise MissingColumn(
            f"{path} looks like a table, since its lines have {kind}: {head[0][:60]!r}. It has no "
            f'header with the column "{reading.text_field}". To read one column, pass --no-header, '
            "or --text-field with its name if the first line is a header. To read each line as "
            "one text, pass --whole-lines.",
            reading.text_field,
        )
    # Such files seldom quote their cells, and their texts often begin with a quote mark.
    no_quotes = reading.no_quotes or (reading.no_header and separator == "\t")
    changes = {"separator": separator, "no_quotes": no_quotes}
    return delimited(path, reading.model_copy(update=changes))


def _is_header(line: str, separator: str | None, reading: ReadConfig) -> bool:
    names = [name.strip(' "') for name in line.split(separator)]
    return not reading.text_field.isdecimal() and find_column(reading.text_field, names) is not None


def _no_columns(path: Path, head: list[str], reading: ReadConfig) -> NoColumns:
    if reading.whole_lines:
        return NoColumns(path, reading.text_field, "with --whole-lines, each line is one text")
    advice = (
        f"It begins {head[0][:60]!r}. If it is a table, pass --separator, and --no-header if it "
        "has no header. If its records take several lines, as in a tagged bibliography, export "
        "them as CSV or tab-delimited text instead."
    )
    layout = "it shows no columns, so each line is one text"
    return NoColumns(path, reading.text_field, layout, advice)


def _most(pattern: re.Pattern[str], head: list[str]) -> bool:
    return sum(bool(pattern.match(line)) for line in head) > 0.7 * len(head)


def _label_and_text(line: str) -> list[str]:
    found = _FASTTEXT.match(line.lstrip())
    return [found[1].strip(), found[2]] if found else ["", line]
