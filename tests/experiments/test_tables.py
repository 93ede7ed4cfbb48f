"""Every table is made, from tiny networks and data, and is not made twice."""

import ast
import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import ppl_models as ppl
from experiments import __main__ as command
from experiments.study import Study, kept
from experiments.topics import HELD_OUT
from helpers import stories
from ppl_models import analysis, guides

EXPERIMENTS = Path(command.__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, decoder, bert):
    """With DATA, and with networks under the hub's names, over which a folder takes precedence."""
    folder, texts = tmp_path_factory.mktemp("results"), stories(150)
    shutil.copytree(decoder, folder / "distilbert/distilgpt2")
    shutil.copytree(decoder, folder / "HuggingFaceTB/SmolLM2-135M")
    shutil.copytree(bert, folder / "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(bert, folder / "distilbert/distilbert-base-uncased")

    def write(name, text):
        (file := folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())

    frame = pd.DataFrame({"text": texts, "category": [*HELD_OUT, *"abcde"] * 15})
    frame = frame.assign(year=frame.index, president=frame.index // 3)
    frame["party"] = [*"xxxyyyxxxyyyzzz"] * 10
    frame["sections"] = [[[0, "a"], [at % 40, "b"]] for at in frame.index]
    parts = {"arxiv/train": frame[:100], "arxiv/valid": frame[100:110], "arxiv/test": frame[110:]}
    for name, rows in (
        parts | {"cities/articles": frame[:40], "sotu/speeches": frame[:60]}
    ).items():
        write(f"{name}.jsonl.gz", rows.to_json(orient="records", lines=True))
    for name in ("snli", "multi30k"):
        write(f"{name}/train.txt", "\n".join(texts[:120]))
        write(f"{name}/test.txt", "\n".join(texts[115:]))
    requests = [[text, text.split()[0]] for text in texts[:60]]
    intents = {"train": requests, "test": requests, "oos_test": [["the the", "oos"]] * 20}
    write("clinc150/data_full.json.gz", json.dumps(intents))
    pieces = [[[60, 64 + at]] * (2 + at // 2) for at in range(3)]
    write("jsb/chorales.json.gz", json.dumps(dict.fromkeys(("train", "valid", "test"), pieces)))
    write("pyro/dmm.py", Path(__file__).with_name("tiny_dmm.py").read_text())
    return folder


@pytest.mark.parametrize("name", command.TABLES)
def test_a_table_has_the_manuals_columns_and_is_made_once(name, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    made = []
    for is_first in (True, False):
        command.main(["data", name, "--size", "trial", "--work", "work"])
        assert ("Computing" in capsys.readouterr().err) == is_first
        made.append(json.loads(Path(f"work/trial/{name}.json").read_text("utf-8")))
    assert made[0] == made[1] and made[0].keys() >= {"commit", "processor", "minutes"}
    assert made[0]["rows"] and "nan" not in json.dumps(made[0]["rows"])
    stored = json.loads((EXPERIMENTS / f"results/{name}.json").read_text("utf-8"))
    assert stored.keys() == made[0].keys()
    assert {*pd.DataFrame(stored["rows"])} == {*pd.DataFrame(made[0]["rows"])}


def test_every_table_has_a_stored_result():
    assert {file.stem for file in EXPERIMENTS.glob("results/*")} == {*command.TABLES}


def test_a_study_goes_on_where_it_stopped_and_counts_each_step_once(tmp_path, monkeypatch):
    now, computed = [0.0], []
    monkeypatch.setattr("experiments.study.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    @kept
    def part(study, seconds):
        now[0] += seconds
        computed.append(seconds)
        return seconds

    @kept
    def whole(study):
        first = part(study, 3) + part(study, 3)
        if computed == [3]:
            computed.append("stopped")
            raise KeyboardInterrupt
        return first + part(study, 4)

    with pytest.raises(KeyboardInterrupt):
        whole(Study(tmp_path, tmp_path, "trial"))
    for _ in range(2):
        assert whole(study := Study(tmp_path, tmp_path, "trial")) == 10
        assert sum(study.seconds.values()) == 7
    assert computed == [3, "stopped", 4]


@pytest.mark.parametrize(("words", "cause"), [([".", "markof"], "no table"), (["none"], "folder")])
def test_a_mistake_is_named_at_once(words, cause, capsys):
    with pytest.raises(SystemExit):
        command.main(words)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("file", sorted(EXPERIMENTS.glob("*.py")), ids=lambda file: file.name)
def test_experiments_use_public_names_alone(file):
    public = {"ppl_models": {*dir(ppl)}, "ppl_models.guides": {*guides.__all__}}
    public |= {"ppl": public["ppl_models"], "analysis": {*analysis.__all__}}
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_models"):
            assert {each.name for each in node.names} <= public[node.module]
        if isinstance(node, ast.Attribute) and (owner := ast.unparse(node.value)) in public:
            assert node.attr in public[owner]
