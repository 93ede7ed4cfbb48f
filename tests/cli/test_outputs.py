"""No command destroys what the user has."""

import csv
import json
import os
import signal
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, stories
from ppl_models import analysis
from ppl_models.data.files import OutputFile
from ppl_models.data.tables import as_cell
from ppl_models.guides import MeanField

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = stories(6)
# Each command that writes a file, with {} for its DATA.
WRITERS = {
    "evaluate": "evaluate ~/run {} --particles 1 --estimator is",
    "encode": "encode ~/run {}",
    "analyze": "analyze ~/run {}",
    "generate": "generate ~/run --like {} --max-length 2",
    "impute": "impute ~/filler {} --masking b1",
    "prepare": "prepare {} --decoder ~/decoder",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, decoder):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "decoder").symlink_to(decoder)
    model = ppl.HTHVAE(decoder, **SMALL)
    ppl.Run(model, MeanField(model, **SMALL_GUIDE)).save("run")
    ppl.Run(ppl.Seq2Seq(TEXTS, layer="none", lstm_width=8)).save("filler")
    pd.DataFrame({"text": TEXTS}).to_json("data.jsonl", orient="records", lines=True)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", WRITERS)
def test_an_input_is_never_replaced_by_any_of_its_names(command, name):
    Path("link.jsonl").symlink_to("data.jsonl")
    Path("hard.jsonl").hardlink_to("data.jsonl")
    before, words = contents(), WRITERS[name].format("~/data.jsonl").split()
    for out in ("data.jsonl", "~/data.jsonl", "run/../data.jsonl", "link.jsonl", "hard.jsonl"):
        for flags in ([], ["--overwrite"]):
            error = command(*words, f"--out={out}", *flags, fails=True)
            assert "an input" in error and "--overwrite" not in error
    assert contents() == before


def test_a_run_a_guide_and_a_folders_documents_are_inputs_too(command):
    Path("posts").mkdir()
    Path("posts/a.txt").write_text(TEXTS[0])
    Path("mine.py").write_text("from ppl_models.guides import MeanField")
    before, words = contents(), ["encode", "run", "posts", "--guide", "mine.py:MeanField"]
    for out in ("run/run.json", *Path("run").glob("*/weights.*"), "posts/a.txt", "mine.py"):
        assert "an input" in command(*words, "--out", out, "--overwrite", fails=True)
    assert contents() == before
    for _ in range(2):  # a file of the user's in the run's folder is not the run's
        command(*words, "--out", "run/mine.h5", "--overwrite")


def test_python_refuses_the_file_that_a_corpus_came_from():
    run, (part, _) = ppl.load("run"), ppl.Corpus.read("data.jsonl").split(1, 0)
    for out in ("data.jsonl", "run/run.json"):
        with pytest.raises(ppl.InputError, match="an input"):
            run.encode(part[:3], out, overwrite=True)
        with pytest.raises(ppl.InputError, match="an input"):
            analysis.report(run, part, out, overwrite=True)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_only_when_asked_and_through_its_link(command, name):
    words = WRITERS[name].format("data.jsonl").split()
    command(*words, "--out=~/new/real.jsonl")
    (real := Path("new/real.jsonl")).chmod(0o600)
    (link := Path("link.jsonl")).symlink_to(real)
    first = real.stat().st_ino
    assert "--overwrite" in command(*words, "--out", link, fails=True)
    command(*words, "--out", link, "--overwrite")
    assert link.is_symlink() and real.stat().st_ino != first
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    assert [*real.parent.iterdir()] == [real]


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WRITERS, "train"])
def test_a_full_disk_gets_one_line_and_leaves_the_earlier_file(command, name):
    line = WRITERS.get(name, "train lm {} --decoder decoder --steps 2")
    words = [*line.format("data.jsonl").split(), "--out", "out.jsonl", "--overwrite"]
    command(*words)
    before = contents()
    for size in (40, sum(map(len, before.values())) // 20 if name == "train" else 80):
        with files_limited_to(size):
            error = command(*words, fails=True)
        assert error.startswith("error: Cannot write") and error.endswith("File too large.\n")
        assert contents() == before


def test_two_writers_of_one_file_do_not_meet():
    one, other = (OutputFile("a.txt", overwrite=True) for _ in range(2))
    with one.writing() as partial:
        partial.write_text("one")
        other.write_text("other")
    assert Path("a.txt").read_text() == "one"
    late, early = (OutputFile("b.txt", overwrite=False) for _ in range(2))
    early.write_text("early")
    with pytest.raises(ppl.InputError, match="exists"):
        late.write_text("late")
    assert Path("b.txt").read_text() == "early"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_what_is_not_an_ordinary_file_is_refused_before_the_work():
    os.mkfifo("pipe")
    for path, cause in (("pipe", "a pipe"), ("run", "a folder"), ("data.jsonl/a", "is a file")):
        with pytest.raises(ppl.InputError, match=cause):
            OutputFile(path, overwrite=True)


@pytest.mark.parametrize("content", ['{"format": "csv", "model": "mine"}', "[1]", "notes"])
def test_a_users_own_run_json_is_no_run(command, content):
    Path("mine").mkdir()
    Path("mine/run.json").write_text(content)
    for flag in ("--overwrite", "--resume"):
        words = ["train", "lm", "data.jsonl", "--decoder", "decoder", "--out", "mine", flag]
        assert "not a run's" in command(*words, fails=True)
    with pytest.raises(ppl.InputError, match="not a run's"):
        ppl.load("run").save("mine", overwrite=True)
    assert "not one that ppl-models wrote" in command("generate", "mine", fails=True)
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {"run.json": content}


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_a_table_holds_no_formula_and_reads_back_as_it_was(command, suffix):
    rows = [
        {"text": "=SUM(A1) [MASK]", "@n": -1.5, "note": note} for note in ("+cmd|x", "-2", "'=a")
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    filled = command("impute", "filler", "a.jsonl", "--out", out := f"b.{suffix}")
    with Path(out).open() as file:
        header, *cells = csv.reader(file, delimiter="," if suffix == "csv" else "\t")
    assert header == ["text", "'@n", "note"]
    assert cells[0] == [f"'{filled['texts'][0]}", "-1.5", "'+cmd|x"]
    again = ppl.Corpus.read(out)
    assert again.texts == filled["texts"]
    assert [each.fields["note"] for each in again] == ["+cmd|x", "-2", "'=a"]


@given(st.text("'=+-@ \t1a(", max_size=5))
def test_a_cell_that_begins_like_a_formula_is_a_plain_number(text):
    if (cell := as_cell(text)).lstrip().startswith(("=", "+", "-", "@")):
        assert float(cell) == float(text)


def test_a_link_to_itself_is_no_folder_for_a_run(tmp_path, command, decoder):
    (texts := tmp_path / "a.txt").write_text("A text.")
    (loop := tmp_path / "loop").symlink_to(loop)
    assert "back to itself" in command("train", "lm", texts, "--out", loop, fails=True)
    assert "its input's documents" in command(
        "prepare", tmp_path, "--out", tmp_path / "b", fails=True
    )


def test_a_limit_reads_only_the_start_of_a_file(command, make_pair, tmp_path):
    ppl.Run(*make_pair(ppl.LM)).save(run := tmp_path / "plain")
    lines = [json.dumps({"text": text}) for text in [*["A."] * 9, "", *stories(99)]]
    (data := tmp_path / "data.jsonl").write_text("\n".join(lines))
    words = ["--limit", 2, "--min-tokens", 4]
    command(
        "prepare", data, "--decoder", make_pair()[0].options["decoder"], "--out", tmp_path / "a"
    )
    prepared = command("evaluate", run, tmp_path / "a", *words)
    data.write_text("\n".join([*lines, "not JSON"]))
    found = command("evaluate", run, data, *words)
    wanted = ppl.load(run).evaluate(stories(99)[:2]).log_likelihood
    for each in (found, prepared):
        assert (each["documents"], each["skipped"]) == (2, 10)
        assert each["log_likelihood"] == pytest.approx(wanted)
