"""The error for a mistake that the user can mend, and the wording that messages share."""


class InputError(ValueError):
    """A bad file, setting or argument. The command prints its message and exits with 2."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """A library's reason for failing, without the advice that it appends."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
