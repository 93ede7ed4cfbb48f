"""A field's value as a label or as a number, the same whichever kind of file it came from."""

import json
import math
import re
from contextlib import suppress
from datetime import date
from numbers import Real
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
    if isinstance(value, str):
        return bool(_ISO_DATE.fullmatch(value.strip()))
    return isinstance(value, date | np.datetime64) and not pd.isna(value)


def number_of(value: Any) -> float:
    """A finite number, or a date in seconds since 1970. Anything else gives NaN."""
    with suppress(ValueError, OverflowError):
        if is_date(value):
            return pd.Timestamp(value.strip() if isinstance(value, str) else value).timestamp()
        if isinstance(value, Real | str) and not isinstance(value, bool):
            return number if math.isfinite(number := float(value)) else math.nan
    return math.nan
