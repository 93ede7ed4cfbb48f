"""Renew the generated parts of the manual, or run a tutorial and put its output into its page.

    python experiments/pages.py
    python experiments/pages.py --run docs/tutorials/first-model.md --data FOLDER

A generated part lies between "<!-- kind: name -->" and "<!-- end -->". A tutorial runs in FOLDER,
which holds its table and the runs of the earlier tutorials.
"""

import argparse
import inspect
import io
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import stored_tables

import ppl_models as ppl
from ppl_models.cli.parser import build_parser
from ppl_models.cli.printing import markdown
from ppl_models.run.registry import installed_names

ROOT = Path(__file__).parents[1]
PART = re.compile(r"(<!-- (?!end)(\w+)(?:: (.*?))? -->\n).*?(<!-- end -->)", re.DOTALL)
CODE = re.compile(r"(```python\n((?:(?!```).)*)```\n)(\n```text\n.*?```\n)?", re.DOTALL)
READING = "reading DATA"


def forward(name: str) -> str:
    return f"```py\n{textwrap.dedent(inspect.getsource(getattr(ppl, name).forward))}```\n"


def example(name: str) -> str:
    return f"```py\n{(ROOT / 'examples' / f'{name}.py').read_text(encoding='utf-8')}```\n"


def commands(_: None) -> str:
    """The flags for reading stand once, and a model lists only those that ht-hvae lacks."""
    parsers, usual = (
        _commands(build_parser()),
        [*_flags(_commands(build_parser("ht-hvae"))["train"])],
    )
    parts = []
    for name, parser in parsers.items():
        rows = [row for row in (usual if name == "train" else _flags(parser)) if row[0] != READING]
        about = f"{parser.description[0].upper()}{parser.description[1:]}."
        about += " These are the flags of `ht-hvae` and `ht-vae`." * (name == "train")
        parts += [f"## {name}\n\n{about}\n", _table(rows)]
        for model in installed_names("model") if name == "train" else ():
            own = [*_flags(_commands(build_parser(model))["train"])]
            lacks = sorted({row[1] for row in usual if row[0] != READING} - {row[1] for row in own})
            if own != usual and model != "linear-gaussian":  # the command cannot train that one
                parts += [f"### train {model}\n\nIt does not take {', '.join(lacks)}.\n"]
                parts += [_table(new)] if (new := [row for row in own if row not in usual]) else []
    parts += ["## Reading data\n\nCommands that read texts also take these flags.\n"]
    return "\n".join([*parts, _table([row for row in usual if row[0] == READING])])


def _commands(parser: Any) -> dict[str, Any]:
    return next(action.choices for action in parser._actions if action.dest == "command")


def _flags(parser: Any) -> Iterator[tuple[str, str, str]]:
    for group in parser._action_groups:
        for action in group._group_actions:
            if action.dest not in ("help", "json"):
                words = [*action.option_strings, *[action.metavar] * bool(action.metavar)]
                meaning = (
                    (action.help or "").replace("%%", "%").replace("[", r"\[").replace("|", r"\|")
                )
                yield group.title, f"`{' '.join(words)}`", meaning


def _table(rows: list[tuple[str, str, str]]) -> str:
    return markdown(["argument", "meaning"], (row[1:] for row in rows))


KINDS = {"forward": forward, "example": example, "commands": commands, "table": stored_tables.table}


def renewed(text: str) -> str:
    return PART.sub(lambda part: f"{part[1]}\n{KINDS[part[2]](part[3])}\n{part[4]}", text)


def pages() -> list[Path]:
    """All but the one that describes the marks."""
    return [page for page in ROOT.glob("docs/**/*.md") if page.name != "contributing.md"]


def run(page: Path, folder: Path) -> None:
    names: dict[str, Any] = {}

    def with_output(block: re.Match[str]) -> str:
        with chdir(folder), redirect_stdout(io.StringIO()) as printed:
            exec(block[2], names)
        wrap = {"width": 100, "subsequent_indent": "    "}
        lines = (textwrap.fill(line, **wrap) for line in printed.getvalue().splitlines())
        return block[1] + ("\n```text\n" + "\n".join(lines) + "\n```\n" if block[3] else "")

    sys.path.append(str(ROOT / "examples"))
    page.write_text(text := CODE.sub(with_output, page.read_text("utf-8")), "utf-8")
    for picture in re.findall(r'savefig\("(.*?)"', text):
        shutil.copy(folder / picture, page.parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, metavar="PAGE")
    parser.add_argument("--data", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    if args.run:
        run(args.run, args.data)
    for page in [] if args.run else pages():
        page.write_text(renewed(page.read_text("utf-8")), "utf-8")
