from pathlib import Path

import pandas as pd
import pytest

import ppl_models as ppl
from helpers import stories
from ppl_models.cli.main import main

SHORT = ["--steps", 2, "--hidden", 8, "--components", 2]


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch, command, bert):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"body": stories(50), "stars": 4, "note": 'a, "b"\nc'})
    frame[:40].to_csv("train.csv", index=False)
    frame[40:].to_csv("test.csv", index=False)
    Path("masked.txt").write_text("The [MASK] paints \x1b[31m.\n\nA dog [MASK] the [MASK].\n")
    flags = ["--text-field", "body", "--encoder", bert, *SHORT]
    command("train", "norbert", "train.csv", *flags, "--layer", "none", "--out", "plain")
    return command(
        "train", "norbert", "train.csv", "--from", "plain", "--layer", "top", *SHORT, "--out", "top"
    )


def test_evaluate(command, capsys, trained):
    assert (trained["stage"], trained["steps"]) == ("fine-tuning", 2)
    stages = dict.fromkeys(record["stage"] for record in ppl.load("top").history)
    assert list(stages) == ["network", "gmvae", "fine-tuning"]
    words = [
        "evaluate",
        "top",
        "test.csv",
        "--masking",
        "high",
        "--against",
        "plain",
        "--out",
        "a.csv",
    ]
    ours, theirs = command(*words), command("evaluate", "plain", "test.csv", "--masking", "high")
    assert ours["against"]["bleu"]["difference"] == pytest.approx(ours["bleu"] - theirs["bleu"])
    assert pd.read_csv("a.csv").masked.sum() == ours["masked"] == theirs["masked"]
    assert main([*words, "--overwrite"]) == 0
    assert "of 2 components" in capsys.readouterr().out


def test_impute(command, capsys):
    result = command("impute", "top", "masked.txt", "--samples", 3, "--top", 2)
    assert result["rows"] == [0, 0, 0, 1, 1, 1]
    assert len(set(result["texts"])) > 2
    assert [len(words) for words in result["alternatives"][-1]] == [2, 2]
    assert command("impute", "top", "masked.txt", "--samples", 3, "--top", 2) == result
    assert all(t.islower() for t in command("impute", "top", "masked.txt", "--rewrite")["texts"])
    assert main(["impute", "top", "masked.txt", "--top", "2"]) == 0
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["more.csv", "more.tsv", "more.jsonl", "more.parquet"])
def test_augmenting_keeps_the_other_columns(command, name):
    words = ["impute", "top", "test.csv", "--masking", "b1", "--samples", 2, "--out", name]
    result, written = command(*words), ppl.Corpus.read(name, "body")
    assert written.texts == result["texts"]
    assert [each.fields for each in written] == [{"stars": "4", "note": 'a, "b"\nc'}] * 20
    assert result["templates"][::2] != result["templates"][1::2]
    assert "--overwrite" in command(*words, fails=True)


def test_augmenting_keeps_the_header_the_types_and_the_quoting(command, bert):
    lines = ["id\ttitle\tText\t\t\tlabel", *['7\tA\tThe "[MASK]" door.\tb\tc\td'] * 2]
    Path("in.tsv").write_text("\n".join(lines))
    flags = ["--title-field", "title", "--encoder", bert, "--steps", 0, "--no-quotes"]
    command("train", "norbert", "in.tsv", *flags, "--out", "titled")
    text = command("impute", "titled", "in.tsv", "--no-quotes", "--out", "out.tsv")["texts"][0]
    header, row, _ = Path("out.tsv").read_text().splitlines()
    assert header == "id\ttitle\tText\t\tUnnamed: 4\tlabel"
    assert row == f"7\tA\t{text}\tb\tc\td"
    frame = pd.DataFrame({"x": [0.5], "text": "A [MASK].", "kind": "a"})
    (frame := frame.astype({"x": "float32", "kind": "category"})).to_parquet("in.parquet")
    command("impute", "titled", "in.parquet", "--samples", 2, "--out", "out.parquet")
    assert pd.read_parquet("out.parquet").dtypes.equals(frame.dtypes)


def test_seq2seq(command):
    train = ["train", "seq2seq", "train.csv", "--text-field", "body", "--lstm-width", 8, *SHORT]
    command(*train, "--attention", "--out", "a")
    command(*train, "--from", "a", "--layer", "states", "--out", "b")
    command(*train, "--out", "b", "--resume", "--steps", 3)
    assert [ppl.load(run).model.layer.place.at for run in "ab"] == ["contexts", "states"]
    assert command("evaluate", "b", "test.csv", "--against", "a")["documents"] == 10
    assert command("impute", "b", "masked.txt")["texts"][1].startswith("A dog ")
    assert "without attention" in command(
        *train, "--from", "a", "--layer", "code", "--out", "c", fails=True
    )


def test_mistakes(command, bert, decoder):
    train = ["train", "norbert", "masked.txt", "--out", "new", "--encoder"]
    command("train", "lm", "masked.txt", "--decoder", decoder, "--steps", 0, "--out", "lm")
    for words, message in (
        ([*train, bert, "--layer", 4], "layers 1 to 3"),
        ([*train, bert, "--layer", 0], "a number from 1, top or none"),
        ([*train, bert, "--beta", 2], "beta is not a setting"),
        ([*train, decoder], "Cannot load the model"),
        (["impute", "top", "test.csv"], "No text has a [MASK]"),
        (["impute", "top", "test.csv", "--masking", "b1", "--out", "a.txt"], "the column stars"),
        (["impute", "top", "masked.txt", "--rewrite", "--top", 2], "does not go with"),
        (["impute", "lm", "masked.txt"], "cannot fill masks"),
        (["evaluate", "top", "test.csv", "--particles", 2], "particles is not a setting"),
        (["evaluate", "lm", "masked.txt", "--masking", "low"], "masking is not a setting"),
        (["evaluate", "top", "test.csv", "--against", "lm"], "do not compare"),
        (["generate", "top"], "cannot generate"),
        (["compare", "top", "plain", "test.csv"], "no guide to compare"),
    ):
        assert message in command(*words, fails=True)
