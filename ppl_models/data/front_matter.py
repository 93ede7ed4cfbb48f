"""The fields at the top of a Markdown file: YAML between `---` lines, or TOML between `+++`."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from ppl_models.errors import InputError, first_line

# It begins with a field's name, which tells it from prose between two horizontal rules.
_FRONT_MATTER = re.compile(
    r"""\s*(?P<fence>---|\+\+\+)[ \t]*\n
    (?=\s*(?P=fence)  # it is empty
        | (?:[ \t]*(?:\#.*)?\n)*+  # or, after any comments, it has a field or a table
          (?:["']?\w[\w .-]*["']?(?::\s|=) | \[\w+\]\n))
    (?P<fields>(?:.*\n)*?)
    (?:(?P=fence)|\.\.\.)[ \t]*(?:\n|\Z)""",
    re.VERBOSE,
)


def split_front_matter(path: Path, content: str) -> tuple[dict[str, Any], str]:
    """The file's fields, and the text that follows them."""
    if (found := _FRONT_MATTER.match(content)) is None:
        return {}, content
    # With the lines above it left empty, a parser's line numbers are the file's.
    written = "\n" * content.count("\n", 0, found.start("fields")) + found["fields"]
    try:
        fields = _yaml(written) if found["fence"] == "---" else tomllib.loads(written)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"{path} has front matter that cannot be read: {_reason(error)}. Mend it, or remove "
            "it. A value that holds a colon or begins with a mark needs quote marks."
        ) from error
    return fields, content[found.end() :]


def _yaml(written: str) -> dict[str, Any]:
    # A few nested aliases can stand for gigabytes.
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(written, yaml.BaseLoader)):
        raise ValueError("a value that begins with * is an alias, and those are not followed")
    # This loader builds no objects, and leaves `no` and `007` as text, as they are in a table.
    fields = yaml.load(written, yaml.BaseLoader) or {}
    if not isinstance(fields, dict):
        raise ValueError('its lines are not of the form "name: value"')
    return fields


def _reason(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        return f"{error.problem} (at line {error.problem_mark.line + 1})"
    return first_line(error)
