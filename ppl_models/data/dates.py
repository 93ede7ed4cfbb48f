"""Dates that are written as text.

pandas parses them. Left to itself it also takes "May", "1st" and "1.2.3" for dates, and guesses
at the order of 01/02/2020 and at the century, so it is given only whole dates that leave no doubt.
"""

import re
from contextlib import suppress

import pandas as pd

# For a date in digits alone: which of its three numbers are the year, the month and the day.
ORDERS = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}

_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\.?,?[ ]"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_YEAR = r"[12]\d{3}"
_GAP = r"[-/., ]{1,2}"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:[ ]?[ap]m)?(?:[ ]?(?:z|[-+]\d\d:?\d\d))?"
_ZONE_NAME = r"[ ](?-i:[A-Z]{2,5})"  # ignored, since CST or IST may be any of several zones

_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ].*)?)?")
_YEAR_LAST = re.compile(r"\D*\d\d?[/.]\d\d?[/.]")
_DATE = re.compile(
    rf"""(?:{_WEEKDAY})?
    (?:
        # 31/7/2018, 07-31-18 or 31.07.18, but not a version such as 3.10.12
        (?P<digits>\d\d?(?P<mark>[-/])\d\d?(?P=mark)(?:{_YEAR}|\d\d)
            | \d\d?\.\d\d?\.{_YEAR} | \d\d\.\d\d\.\d\d)
        # 31-Jul-18, 31JUL2018 or July 31st, 2018
        | (?P<day>{_DAY}(?:[ ]of)?(?:{_GAP})?{_MONTH} | {_MONTH}{_GAP}{_DAY}(?={_GAP}))
            (?:{_GAP})?(?P<year>{_YEAR}|\d\d)
        # 2018/7/31, 2018.07.31, 2018-Jul-31, July 2018, or Tue Jul 31 10:00:00 +0000 2018
        | (?P<plain>{_YEAR}(?:[-/]\d\d?[-/]\d\d? | \.\d\d\.\d\d | {_GAP}{_MONTH}(?:{_GAP}\d\d?)?)
            | {_MONTH}{_GAP}(?:{_DAY}[ ]{_CLOCK}[ ])?{_YEAR})
    )
    (?:(?:T|,?[ ]|[ ]at[ ])(?P<clock>{_CLOCK})(?:{_ZONE_NAME})?)?""",
    re.IGNORECASE | re.VERBOSE,
)


def readings(text: str) -> dict[str, float]:
    """The date in seconds since 1970, under each of the `ORDERS` in which the text is one."""
    spellings = _spellings(" ".join(text.split()))
    seconds = {}
    for spelling in set(spellings.values()):
        with suppress(ValueError, OverflowError):
            seconds[spelling] = pd.Timestamp(spelling).timestamp()
    return {order: seconds[each] for order, each in spellings.items() if each in seconds}


def usual_readings(text: str) -> dict[str, float]:
    """Those that a writer may have meant. With slashes or dots, a short year comes last."""
    found = readings(text)
    if _YEAR_LAST.match(text):
        found.pop("year-first", None)
    return found


def _spellings(text: str) -> dict[str, str]:
    """For each order, the text in a form that has only one reading."""
    if (found := _DATE.fullmatch(text)) is None:
        return dict.fromkeys(ORDERS, text) if _ISO.fullmatch(text) else {}
    clock = found["clock"] or ""
    if found["digits"] is None:
        date = found["plain"] or f"{found['day']} {_with_century(found['year'])}"
        return dict.fromkeys(ORDERS, f"{date} {clock}".strip())
    numbers, spellings = re.findall(r"\d+", found["digits"]), {}
    for order, places in ORDERS.items():
        year, month, day = (numbers[at] for at in places)
        if len(year) > 1 and len(day) <= 2:
            spellings[order] = f"{_with_century(year)}-{month:0>2}-{day:0>2} {clock}".strip()
    return spellings


def _with_century(year: str) -> str:
    """As `strptime` has it. pandas would go by today's date, and a run's scores would change."""
    if len(year) == 4:
        return year
    return f"19{year}" if int(year) >= 69 else f"20{year}"
