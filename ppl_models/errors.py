"""The error for a mistake that the user can mend, and the wording that messages share."""

import inspect
import warnings


class InputError(ValueError):
    """The `ValueError` for a bad file, setting or argument.

    Its message names the cause and the way out. The command prints it and exits with 2.

    Examples:
        >>> try:
        ...     ppl.Corpus.read("missing.csv")
        ... except ppl.InputError as error:
        ...     print(error)
        missing.csv does not exist.
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that called into this package."""
    frame, level, outermost = inspect.currentframe(), 1, 1
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=outermost + 1)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """A library's reason for failing, without the advice that it appends."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
