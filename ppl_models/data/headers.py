"""The names of a table's columns: from its header, or their numbers if it has none."""

import re
from collections.abc import Iterable
from statistics import mode

from ppl_models.data.config import ReadConfig
from ppl_models.data.sources import MissingColumn
from ppl_models.errors import InputError

Row = tuple[str, list[str]]  # its place, and its cells

_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
# Three words, a sentence's last mark, or several characters of a script that has no spaces.
_PROSE = re.compile(r"\S+\s+\S+\s+\S|\w ?[.!?]\s*$|[\u0e00-\u0eff\u3000-\u9fff]{5}")
# Qualtrics puts a row of its questions' wording under the header, which spells some of its own
# columns' names with spaces. In CSV and TSV, though not in a workbook, a row of JSON follows.
_QUALTRICS_LABELS = {
    ("StartDate", "Start Date"),
    ("EndDate", "End Date"),
    ("RecordedDate", "Recorded Date"),
    ("ResponseId", "Response ID"),
}
_QUALTRICS_ID = re.compile(r"""["\s]*\{\s*["']+ImportId["']+\s*:""")
_NO_HEADER = "If the file has no header, pass --no-header, and --text-field with a number from 1."


def find_column(wanted: str, columns: Iterable[str]) -> str | None:
    """The column named `wanted`, or else the only one that differs by case or outer spaces."""
    alike = [name for name in columns if name.strip().casefold() == wanted.strip().casefold()]
    if wanted in alike:
        return wanted
    return alike[0] if len(alike) == 1 else None


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(head: list[Row], reading: ReadConfig) -> tuple[list[str], int]:
    """The columns' names, and how many of the table's first rows come before its data."""
    if reading.no_header:
        return _numbered(head, reading)
    for at, (place, row) in enumerate(head):
        if (name := find_column(reading.text_field, row)) is None:
            continue
        if not all(_is_title(title, row) for _, title in head[:at]):
            break
        start = at + 1 + _further_header_rows(row, head[at + 1 :])
        below = _column(head[start:], row.index(name))
        if name != "text" and _is_a_label(name, below):
            raise InputError(f'{place}: "{name}" is a value, not a column\'s name. {_NO_HEADER}')
        named = [name for name in row if name.strip()]
        if twice := sorted({name for name in named if named.count(name) > 1}):
            raise InputError(f'{place} has two columns named "{twice[0]}". Rename one.')
        # Columns with no name would otherwise take each other's place.
        return [f"Unnamed: {i}" if name in row[:i] else name for i, name in enumerate(row)], start
    raise _no_such_column(head, reading.text_field)


def _further_header_rows(header: list[str], below: list[Row]) -> int:
    """How many of the rows under a header belong to it, as in an export from Qualtrics."""
    rows = [row for _, row in below[:2]]
    for count, row in enumerate(rows, start=1):
        if 2 * sum(bool(_QUALTRICS_ID.match(cell)) for cell in row) > filled(row):
            return count
    if rows and not _QUALTRICS_LABELS.isdisjoint(zip(header, rows[0], strict=False)):
        return 1
    return 0


def quoted_with_apostrophes(place: object) -> InputError:
    return InputError(
        f"{place} quotes its cells with apostrophes ('), and only double quote marks (\") are "
        "read as quoting. Save the file with those. In Python, you can instead give "
        'Corpus.from_pandas what pandas.read_csv reads with quotechar="\'" (and with '
        r"""escapechar="\\" if the file has \' inside its cells)."""
    )


def _no_such_column(head: list[Row], name: str) -> InputError:
    for place, row in head[:3]:
        if find_column(f"'{name}'", row):
            return quoted_with_apostrophes(place)
    place, widest = max(head[:3], key=lambda row: filled(row[1]))
    advice = "Pass --text-field with one of those."
    if len(widest) == 1:
        advice = (
            "Pass --text-field with that name, or --separator if the cells are separated by "
            "another character. A header of one column must be the first row."
        )
    if any(_PROSE.search(cell) or _NUMBER.fullmatch(cell) for cell in widest):
        advice = f"That looks like data, not a header. {_NO_HEADER} Otherwise: {advice}"
    else:
        advice += f" {_NO_HEADER}"
    names = ", ".join(widest)[:300]
    return MissingColumn(f'{place} has no column "{name}" (it has: {names}). {advice}', name)


def _numbered(head: list[Row], reading: ReadConfig) -> tuple[list[str], int]:
    """The names are "1", "2" and so on. With no number given, the one of prose is the text."""
    # The commonest, so that a row with a stray separator is an error, and does not lose its end.
    width = mode(len(row) for _, row in head)
    names, place = [str(number) for number in range(1, width + 1)], head[0][0]
    columns = [_column(head, at) for at in range(width)]
    prose = [
        name
        for name, cells in zip(names, columns, strict=True)
        if width == 1 or 2 * sum(bool(_PROSE.search(cell)) for cell in cells) > len(cells)
    ]
    shown = "; ".join(f"{n}: {''.join(c[:1])[:30]!r}" for n, c in zip(names, columns, strict=True))
    advice = f"Pass --text-field with the number of the texts' column ({shown[:300]})."
    if reading.text_field == "text":
        if len(prose) != 1:
            raise InputError(f"{place} does not show which column has the texts. {advice}")
        return ["text" if name in prose else name for name in names], 0
    for name in filter(None, (reading.text_field, reading.title_field)):
        if name not in names:
            raise MissingColumn(
                f'{place} has no column "{name}": they count from 1. {advice}', name
            )
    chosen = columns[names.index(reading.text_field)]
    if prose and reading.text_field not in prose:
        if all(map(_NUMBER.fullmatch, chosen)):
            raise InputError(f"{place}: column {reading.text_field} holds numbers. {advice}")
        if 2 * len({*chosen}) <= len(chosen):
            raise InputError(f"{place}: column {reading.text_field} holds labels. {advice}")
    return names, 0


def _column(rows: list[Row], at: int) -> list[str]:
    return [row[at] for _, row in rows if at < len(row) and row[at].strip()]


def _is_a_label(name: str, below: list[str]) -> bool:
    """Whether a column's supposed name stands over labels or numbers, and is like them."""
    if any(map(_PROSE.search, below)):
        return False
    return bool(_NUMBER.fullmatch(name)) or (name in below and 2 * len({*below}) <= len(below) + 1)


def _is_title(row: list[str], header: list[str]) -> bool:
    """It has fewer cells and ends sooner. A header with an unnamed index has only the first."""
    own, other = ([at for at, cell in enumerate(each) if cell.strip()] for each in (row, header))
    return len(own) < len(other) and own[-1] < other[-1]
