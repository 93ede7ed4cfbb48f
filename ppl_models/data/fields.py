"""A field's value as a label or as a number, the same whichever kind of file it came from."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.data.dates import ORDERS, readings, usual_readings
from ppl_models.errors import InputError

_USE_ISO = "Write them as 2024-12-31."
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
    """Whether it is a date in some order of day, month and year."""
    return bool(readings(label_of(value)))


def is_number_or_date(value: Any) -> bool:
    return not math.isnan(number_of(value)) or is_date(value)


def number_of(value: Any, order: str | None = None) -> float:
    """A finite number, or a date in seconds since 1970. Anything else gives NaN.

    So does a date such as 01/02/2020, unless `order` is that of its column.
    """
    label = label_of(value)
    with suppress(ValueError):
        number = float(label)
        return number if math.isfinite(number) else math.nan
    if order is not None:
        return readings(label).get(order, math.nan)
    seconds = set(usual_readings(label).values())
    return seconds.pop() if len(seconds) == 1 else math.nan


def numbers_of(values: Sequence[Any], name: str) -> list[float]:
    """`number_of` for the whole field `name`, all of whose dates are in one order."""
    order = date_order(values, name)
    return [number_of(value, order) for value in values]


def date_order(values: Iterable[Any], name: str, advice: str = _USE_ISO) -> str | None:
    """The one order that fits all of a field's dates, or None if several do and all agree."""
    labels = dict.fromkeys(map(label_of, values))
    dates = {label: seconds for label in labels if (seconds := usual_readings(label))}
    fitting = [order for order in ORDERS if all(order in each for each in dates.values())]
    if not fitting:
        # For each order, the first date that rules it out.
        against = (next(label for label in dates if order not in dates[label]) for order in ORDERS)
        shown = " and ".join(f'"{label}"' for label in dict.fromkeys(against))
        raise InputError(f'The dates in "{name}" are not in one order: it has {shown}. {_USE_ISO}')
    for label, seconds in dates.items():
        if len({seconds[order] for order in fitting}) > 1:
            raise InputError(
                f'The dates in "{name}", such as "{label}", may be {" or ".join(fitting)}, and '
                f"none of them shows which. {advice}"
            )
    return fitting[0] if len(fitting) == 1 else None
