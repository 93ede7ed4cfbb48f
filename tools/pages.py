"""Renew the generated parts of the manual, or run a tutorial and put its output into its page.

    python tools/pages.py
    python tools/pages.py --run docs/tutorials/first-model.md --data FOLDER

A generated part lies between "<!-- kind: name -->" and "<!-- end -->". A tutorial runs in FOLDER,
which holds its table and the runs of the earlier tutorials.
"""

import argparse
import inspect
import io
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import ppl_models as ppl
from ppl_models.cli.parser import build_parser
from ppl_models.errors import counted
from ppl_models.run.registry import installed_names

ROOT = Path(__file__).parents[1]
PART = re.compile(r"(<!-- (?!end)(\w+)(?:: (.*?))? -->\n).*?(<!-- end -->)", re.DOTALL)
CODE = re.compile(r"(```python\n((?:(?!```).)*)```\n)(\n```text\n.*?```\n)?", re.DOTALL)

Flag = tuple[str, str]  # as it is typed, and its meaning


def forward(name: str) -> str:
    return f"```py\n{textwrap.dedent(inspect.getsource(getattr(ppl, name).forward))}```\n"


def example(name: str) -> str:
    return f"```py\n{(ROOT / 'examples' / f'{name}.py').read_text(encoding='utf-8')}```\n"


def table(name: str) -> str:
    """A stored result, and where it comes from."""
    result = json.loads((ROOT / "experiments/results" / f"{name}.json").read_text("utf-8"))
    fullest_first = sorted(result["rows"], key=len, reverse=True)  # which has the columns in order
    header = [*dict.fromkeys(column for row in fullest_first for column in row)]
    rows = ([row.get(column, "") for column in header] for row in result["rows"])
    machine = result["gpu"] or f"{result['processor']}, {counted(result['threads'], 'thread')}"
    about = f"Commit {result['commit']}; {machine}; {result['minutes']:.0f} min."
    return f"{_markdown(header, rows)}\n*Table `{name}`. {about}*\n"


def commands(_: None) -> str:
    """What three commands have alike stands once, and a model lists only what is new."""
    parsers = _commands(build_parser("ht-hvae"))
    flags = {name: [*_flags(parser)] for name, parser in parsers.items()}
    users: dict[Flag, list[str]] = {}
    for name, own in flags.items():
        for flag in own:
            users.setdefault(flag, []).append(name)
    shared = {flag: names for flag, names in users.items() if len(names) >= 3}
    parts = []
    for name, parser in _commands(build_parser()).items():
        about = f"{parser.description[0].upper()}{parser.description[1:]}."
        about += " These are the flags of `ht-hvae` and `ht-vae`." * (name == "train")
        inputs = " ".join(flag for flag, _ in flags[name] if not flag.startswith("-"))
        parts += [f"## {name}\n\n    {f'ppl-models {name} {inputs}'.strip()}\n\n{about}\n"]
        parts += [_table(flag for flag in flags[name] if flag not in shared)]
        if name == "train":
            parts += _other_models(flags[name])
    parts += ["## Shared arguments\n"]
    for names in dict.fromkeys(map(tuple, shared.values())):
        parts += [f"These are for {', '.join(f'`{name}`' for name in names)}.\n"]
        parts += [_table(flag for flag, own in shared.items() if tuple(own) == names)]
    return "\n".join(parts)


def _other_models(usual: list[Flag]) -> Iterator[str]:
    shown = {*usual}
    for model in installed_names("model"):
        own = [*_flags(_commands(build_parser(model))["train"])]
        if own == usual or model == "linear-gaussian":  # the command cannot train that one
            continue
        lacks = sorted({name.split()[0] for name, _ in usual} - {e.split()[0] for e, _ in own})
        yield f"### train {model}\n\nIt does not take {', '.join(f'`{e}`' for e in lacks)}.\n"
        if above := [f"`{flag[0].split()[0]}`" for flag in own if flag in shown - {*usual}]:
            yield f"It takes {', '.join(above)} as an earlier model here does.\n"
        if new := [flag for flag in own if flag not in shown]:
            yield _table(new)
        shown |= {*own}


def _commands(parser: Any) -> dict[str, Any]:
    return next(action.choices for action in parser._actions if action.dest == "command")


def _flags(parser: Any) -> Iterator[Flag]:
    for action in parser._actions:
        if action.dest not in ("help", "json"):
            words = [*action.option_strings, *[action.metavar] * bool(action.metavar)]
            meaning = (action.help or "").replace("%%", "%").replace("[", r"\[").replace("|", r"\|")
            yield " ".join(words), meaning


def _table(flags: Iterable[Flag]) -> str:
    return _markdown(["argument", "meaning"], ((f"`{name}`", meaning) for name, meaning in flags))


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


KINDS = {"forward": forward, "example": example, "commands": commands, "table": table}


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
