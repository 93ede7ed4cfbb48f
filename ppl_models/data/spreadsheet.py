"""A table as a CSV file that a spreadsheet opens as it is meant."""

import pandas as pd

from ppl_models.data.fields import label_of
from ppl_models.data.files import OutputFile
from ppl_models.data.tables import as_cell
from ppl_models.errors import counted, warn

_MOST_UNITS = 32_000  # of UTF-16. Excel spills a cell of over 32,767 into the next rows


def write_spreadsheet(file: OutputFile, table: pd.DataFrame) -> None:
    """With a byte-order mark, without which Excel does not take it as UTF-8."""
    cells = table.astype(object).map(_as_text).rename(columns=_as_text)
    short = cells.map(_shortened)
    if cut := int((short != cells).sum(axis=None)):
        warn(f"{file.path} has only the start of {counted(cut, 'text')}, as a cell holds no more.")
    with file.writing() as partial:
        short.to_csv(partial, index=False, encoding="utf-8-sig", errors="backslashreplace")


def _as_text(value: object) -> str:
    """On one line, and never a formula."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    text = label_of(value) if pd.api.types.is_list_like(value) else str(value)
    return as_cell(" ".join(text.replace("\0", " ").split()))


def _shortened(text: str) -> str:
    units = text.encode("utf-16-le", "surrogatepass")
    if len(units) <= 2 * _MOST_UNITS:
        return text
    return units[: 2 * _MOST_UNITS].decode("utf-16-le", "ignore") + "…"
