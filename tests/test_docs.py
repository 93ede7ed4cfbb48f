"""The examples in the README and docs/ run, on a tiny decoder and for a few steps."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

import ppl_models as ppl
from helpers import stories
from ppl_models import analysis, guides
from ppl_models.cli.main import main
from ppl_models.cli.parser import build_parser
from ppl_models.run.registry import installed_names

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
}
SHORTER = {
    r"--(minutes|steps) [1-9]\d*": "--steps 2",
    r"(minutes|steps)=[1-9]\d*": "steps=2",
    r"--(refine|particles|limit) \d+": r"--\1 2",
    r"\b(particles|refine)=\d+": r"\1=2",
    r"range\(50\)|sample\(20_000\)": lambda found: re.sub(r"[\d_]{2,}", "20", found[0]),
    r"(ppl-models (generate|interpolate|rewrite) \S+)": r"\1 --max-length 8",
    r"--m(in|ax)-tokens \d+": "",
    r"\[:(8|20|100|200)\]": "[:2]",
    r"(ppl-models analyze \S+)": r"\1 --decoded 2",
    r"split\(0.95, 0.05\)": "split(0.6, 0.4)",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def examples(page):
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", PAGES[page], re.DOTALL):
        for pattern, replacement in SHORTER.items():
            code = re.sub(pattern, replacement, code)
        if language == "python":
            yield code
            continue
        lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
        yield from (words[1:] for words in lines if words[:1] == ["ppl-models"])


@pytest.mark.parametrize("page", sorted(page for page in PAGES if any(examples(page))))
def test_examples_run(page, tmp_path, monkeypatch, decoder, encoder, bert):
    monkeypatch.chdir(tmp_path)
    # A folder takes precedence over a hub name.
    shutil.copytree(decoder, "distilbert/distilgpt2")
    shutil.copytree(decoder, "HuggingFaceTB/SmolLM2-135M")
    shutil.copytree(encoder, "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(bert, "google-bert/bert-base-uncased")
    for example in ROOT.glob("examples/*.py"):
        shutil.copy(example, ".")
    monkeypatch.syspath_prepend(ROOT / "examples")
    frame = pd.DataFrame({"body": stories(70), "title": "A review", "stars": 4})
    frame["category"] = ["math.AP", "cs.CV"] * 35
    frame.to_csv("reviews.csv", index=False)
    frame.rename(columns={"body": "abstract"}).to_csv("abstracts.csv", index=False)
    if "tutorials" in page and 'ppl.load("runs/first")' in PAGES[page]:  # the first one's run
        ppl.Run(model := ppl.HTHVAE(), guides.Iterative(model)).save("runs/first")
    frame = frame.rename(columns={"body": "text"})
    for name, rows in {"train": frame[:36], "valid": frame[36:40], "test": frame[40:]}.items():
        rows.to_json(f"{name}.jsonl", orient="records", lines=True)
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        else:
            assert main(example) == 0, example


def test_the_generated_parts_are_up_to_date(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    pages = import_module("pages")
    for page in pages.pages():
        assert pages.renewed(text := page.read_text("utf-8")) == text, page


def test_the_reference_has_every_flag():
    parsers = [build_parser(model) for model in installed_names("model")]
    commands = [
        c for p in parsers for a in p._actions if a.dest == "command" for c in a.choices.values()
    ]
    flags = {flag for each in commands for flag in each._option_string_actions}
    assert set(re.findall(r"`(--?[a-z-]+)", PAGES["docs/reference/commands.md"])) == flags - {"-h"}


def test_the_reference_has_every_public_name():
    named = re.findall(r"^::: .*\.(\w+)$", PAGES["docs/reference/python.md"], re.MULTILINE)
    assert sorted(named) == sorted([*ppl.__all__, *guides.__all__, *analysis.__all__])


def test_every_tutorial_has_its_outputs():
    assert [page for page, text in PAGES.items() if "```text\n```" in text] == []


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_lead_to_headings(page):
    """The site's build checks those of the other pages."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", PAGES[page]):
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, "").lower(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
        assert (ROOT / target).exists() and anchor in {"", *anchors}, (target, anchor)
