import json
from pathlib import Path

import pandas as pd
import pytest

from helpers import planted
from ppl_models.cli.main import main
from ppl_models.text.decoders.causal_lm import CausalLM

TEXTS, NAMES = planted(60)


@pytest.fixture
def found(tmp_path, monkeypatch, command, decoder):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"body": TEXTS, "topic": NAMES, "note": "=1+1", "change": -2.5})
    frame.loc[3, "body"], frame.loc[4, "body"] = "", "@naïve\nline " + TEXTS[4]
    frame["group"] = [*"abcdef"] * 10
    frame.to_csv("reviews.csv", index=False)
    words = ["reviews.csv", "--text-field", "body", "--decoder", decoder, "--topic-steps", 5]
    with monkeypatch.context() as patch:
        patch.setattr(CausalLM, "log_probs", None)  # no text is scored by the decoder
        return command(
            "topics",
            *words,
            "--topics",
            3,
            "--by",
            "group",
            "--stop-word",
            "meets",
            "--out",
            "kept",
        )


def test_a_file_gives_topics_tables_and_a_report(found):
    assert Path("kept/documents.csv").read_bytes().startswith(b"\xef\xbb\xbfrow,topic,name")
    documents = pd.read_csv("kept/documents.csv")
    assert documents.row.tolist() == [*range(60)] and documents["topic (data)"].tolist() == NAMES
    assert documents.topic.isna().tolist() == [row == 3 for row in range(60)]
    assert ({*documents.note}, {*documents.change}) == ({"'=1+1"}, {-2.5})
    assert documents.body[4].startswith("'@naïve line")
    topics = pd.read_csv("kept/topics.csv")
    assert topics.words.tolist() == [", ".join(each["words"]) for each in found["topics"]]
    assert not topics.words.str.contains("meets").any()
    assert {*pd.read_csv("kept/passages.csv").row} == {*range(60)} - {3}
    page = Path("kept/report.html").read_text(encoding="utf-8")
    assert "<h1>reviews.csv</h1>" in page and "It has 59 documents" in page
    assert page.count("<h2>How does group = ") == 6 and "latent" not in page


def test_saved_topics_serve_the_other_commands(found, command, capsys):
    stored = json.loads((file := Path("kept/topics.json")).read_text(encoding="utf-8"))
    stored["topics"][1]["name"] = "delays"
    file.write_text(json.dumps(stored))
    pd.DataFrame({"body": TEXTS[5:20]}).to_csv("new.csv", index=False)
    assigned = command("topics", "new.csv", "--using", "kept", "--out", "new/a.csv")["documents"]
    assert [e["topic"] for e in assigned] == [e["topic"] for e in found["documents"][5:20]]
    assert len(pd.read_csv("new/a.csv")) == 15
    assert main(["topics", "reviews.csv", "--using", "kept"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 60 and lines[3].endswith("no text")
    command("topics", "new.csv", "--using", "kept", "--out", "day")
    assert "delays" in Path("day/report.html").read_text(encoding="utf-8")
    command("generate", "kept/run", "--topic", 1, "--using", "kept", "--max-length", 3)
    assert "Topic 1 of 3: delays" in command.stderr
    words = ["kept/run", "new.csv", "--using", "kept", "--decoded", 2, "--out", "a.html"]
    assert command("analyze", *words)["topics"][1]["name"] == "delays"


def test_mistakes_are_named_before_any_work(found, command):
    before = {each: each.read_bytes() for each in Path("kept").glob("*.*")}
    for cause, words in {
        "--overwrite": "--out kept",
        "destroy an input": "--using kept --out kept --overwrite",
        "leave out --topics": "--using kept --topics 4",
        "Give --out": "",
        'no field "town"': "--by town --out other",
        "does not exist": "--using nowhere",
    }.items():
        assert cause in command(
            "topics", "reviews.csv", "--text-field", "body", *words.split(), fails=True
        )
    assert before == {each: each.read_bytes() for each in Path("kept").glob("*.*")}
    assert not Path("other").exists()


@pytest.mark.parametrize(
    "texts",
    [
        ["The same text."] * 30,
        ["😀", "!!", "🎉 🎉"],
        ["One cow.", " ".join(TEXTS)],
        ["猫が好き。", "犬"],
    ],
)
def test_tiny_and_odd_corpora_have_a_result(tmp_path, monkeypatch, command, decoder, texts):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": texts}).to_json("a.jsonl", orient="records", lines=True)
    found = command("topics", "a.jsonl", "--decoder", decoder, "--topic-steps", 2, "--out", "kept")
    assert len(found["documents"]) == len(texts)
    assert (len(found["topics"]) == 1) == (len({*texts}) == 1)
    Path("one.txt").write_text("A single new text.")
    assert command("topics", "one.txt", "--using", "kept/topics.json", "--out", "new")["files"]
    again = command(
        "topics", "a.jsonl", "--run", "kept/run", "--topics", 1, "--out", "kept", "--overwrite"
    )
    assert [each["share"] for each in again["topics"]] == [pytest.approx(1)]


def test_other_sources_give_the_same_topics(found, command, decoder):
    frame = pd.DataFrame({"text": TEXTS[5:9], "id": [*"abcd"]})
    frame.to_excel("a.xlsx", index=False, startrow=2)
    frame.to_csv("a.csv", index=False, sep=";", encoding="utf-8-sig")
    command("prepare", "a.csv", "--decoder", decoder, "--out", "a.h5")
    Path("folder").mkdir()
    for text, name in frame.to_numpy():
        Path("folder", f"{name}.txt").write_text(text)
    for source in ("a.xlsx", "a.csv", "a.h5", "folder"):
        command("topics", source, "--using", "kept", "--out", "out.csv", "--overwrite")
        table = pd.read_csv("out.csv")
        assert table.topic.tolist() == [each["topic"] for each in found["documents"][5:9]]
        assert table.text.tolist() == TEXTS[5:9]
