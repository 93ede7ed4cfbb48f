"""The error for a mistake that the user can mend, and the wording that messages share."""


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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """A library's reason for failing, without the advice that it appends."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
