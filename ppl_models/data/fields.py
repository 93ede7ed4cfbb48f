"""A field's value as a label or as a number, the same whichever kind of file it came from."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ].*)?)?")
_WHOLE = re.compile(r"(-?\d+)\.0")


def label_of(value: Any) -> str:
    """As text, and "" if it is missing. So 4, 4.0 and "4" are one label, as True and "true" are."""
    if isinstance(value, list | tuple | dict | np.ndarray):
        return json.dumps(value, default=str, ensure_ascii=False)
    text = "" if pd.isna(value) else str(value).strip()
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.capitalize() if text.lower() in ("true", "false") else text


def is_date(value: Any) -> bool:
    """Of text, only ISO 8601 is, since 01/02/2020 may be either of two days."""
    return bool(_ISO_DATE.fullmatch(label_of(value)))


def number_of(value: Any) -> float:
    """A finite number, or a date in seconds since 1970. Anything else gives NaN."""
    with suppress(ValueError, OverflowError):
        label = label_of(value)
        number = pd.Timestamp(label).timestamp() if is_date(label) else float(label)
        return number if math.isfinite(number) else math.nan
    return math.nan
