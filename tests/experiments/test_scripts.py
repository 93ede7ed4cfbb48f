import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ppl_models as ppl
from helpers import SMALL, stories
from ppl_models.guides import MeanField

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(stories(20)))
    return tmp_path / "data.txt"


def test_tuning_runs_each_trial_once(tmp_path, data, decoder, command, monkeypatch):
    def in_this_process(words):
        return json.dumps(command(*words[3:], "--decoder", decoder))

    out = tmp_path / "out.jsonl"
    monkeypatch.setattr(subprocess, "check_output", in_this_process)
    monkeypatch.setattr(
        sys, "argv", ["tune", str(data), str(data), "--out", str(out), "--steps", "1"]
    )
    for _ in range(2):
        trials = runpy.run_path(EXPERIMENTS / "tune.py", run_name="__main__")["TRIALS"]
    assert [json.loads(line)["trial"] for line in out.read_text().splitlines()] == trials


def test_the_steering_measures():
    script = runpy.run_path(EXPERIMENTS / "steering.py")
    sources = np.eye(4)
    # Right; wrong; nearest to another group's, but first in its own; a tie.
    written = np.array([[1, 0, 0, 0], [1, 0, 0, 0], [0.8, 0, 0.6, 0], [0, 0, 0, 0]])
    assert script["source_first"](sources, written, 2) == 0.5
    assert script["repeated_trigrams"]("a b c A b c") == 0.25
    assert script["repeated_trigrams"]("a b") == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_steering_makes_its_table_and_plot(
    tmp_path, data, decoder, encoder, command, monkeypatch, capsys
):
    short = ["--decoder", decoder, "--steps", 2]
    for model, flags in {"lm": [], "ht-hvae": ["--rate", 9]}.items():
        command("train", model, data, *flags, "--out", tmp_path / model, *short)
    monkeypatch.setattr(subprocess, "check_output", lambda words: json.dumps(command(*words[3:-1])))
    words = f"{data} lm ht-hvae --out out --min-tokens 1 --limit 3 --groups 2 --group-size 2"
    words += " --max-length 20"
    monkeypatch.setattr(
        sys, "argv", ["", *words.split(), "--judge", decoder, "--embedder", encoder]
    )
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXPERIMENTS / "steering.py", run_name="__main__")
    assert "| 1.000 (1.000 to 1.000) |" in capsys.readouterr().out
    assert len(json.loads(Path("out/ht-hvae.texts.json").read_text())["global"]) == 4
    assert Path("out/steering.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ablation_tells_an_idle_part_from_a_busy_one(tmp_path, data, decoder, monkeypatch, capsys):
    model = ppl.HTHVAE(decoder, plan_enters="everywhere")
    with torch.no_grad():  # the gate starts as a constant, and this map is made to matter
        model.decoder.planning.to_output.weight.normal_(std=3)
    ppl.Run(model, MeanField(model)).save(tmp_path / "run")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run"), str(data), "--limit", "4"])
    runpy.run_path(EXPERIMENTS / "ablate.py", run_name="__main__")
    lost = dict(re.findall(r"\| (the .+) \| (\S+) ±", capsys.readouterr().out))
    assert float(lost["the gate"]) == 0
    assert abs(float(lost["the map to its output"])) > 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_samples_of_each_kind_stay_text(tmp_path, decoder, monkeypatch, capsys):
    for name in ("plain", "titled"):
        model = ppl.HTHVAE(decoder, conditional=name == "titled")
        ppl.Run(model, MeanField(model)).save(tmp_path / name)
    rows = zip(stories(4), ["math.AP", "cs.CV"] * 2, strict=True)
    records = [{"text": text, "title": "A\n# <b>", "category": c} for text, c in rows]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.chdir(tmp_path)
    words = ["", "plain", "plain", "data.jsonl", "--titled", "titled", "--max-length", "8"]
    monkeypatch.setattr(sys, "argv", words)
    runpy.run_path(EXPERIMENTS / "samples.py", run_name="__main__")
    lines = capsys.readouterr().out.split("\n")
    outside_blocks = [line for line in lines if line.strip() and not line.startswith("    ")]
    assert [line[:3] for line in outside_blocks] == ["## "] * 8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_guides_are_fitted_compared_and_plotted(
    tmp_path, data, decoder, command, monkeypatch, capsys
):
    def script(words):
        monkeypatch.setattr(sys, "argv", ["", *words.split(), "--out", "out"])
        runpy.run_path(str(EXPERIMENTS / "compare_guides.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    command("train", "ht-hvae", data, "--decoder", decoder, "--steps", 2, "--out", "run")
    guides, few = "--guides structured backward", f"run {data} --min-tokens 1 --limit 3"
    script(f"fit run {data} {data} {guides} --steps 1")
    table = script(f"table {few} {guides} --particles 2 --refine 1 --refined backward")
    names = [line.split(" | ")[0][2:] for line in table.splitlines()[2:]]
    assert names == ["as trained", "structured", "backward", "backward, refined"]
    assert script(f"table {few} {guides} --particles 2 --refine 1 --refined backward") == table
    assert len(script(f"curve {few} --particles 1 4").splitlines()) == 5
    assert Path("out/estimators.png").read_bytes().startswith(b"\x89PNG")


def test_coherence_is_scored_by_every_judge(
    make_pair, tmp_path, data, encoder, monkeypatch, capsys
):
    ppl.Run(*make_pair(ppl.LM)).save(tmp_path / "lm")
    ppl.Run(*make_pair(shaken=True)).save(tmp_path / "vae")
    data.write_text("\n".join(stories(80)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(data), "lm", "vae", "--embedder", encoder])
    script = runpy.run_path(str(EXPERIMENTS / "coherence.py"), run_name="__main__")
    assert len(re.findall(r"% ± \d+% \| \d+% ±", capsys.readouterr().out)) == 4

    made = script["trials"](ppl.load("lm").model, ppl.Corpus(stories(80)), 9)
    places = {tuple(each.planted): each.place for each in made}
    oracle = script["Judge"](
        lambda texts: np.array([float(text in [each.original for each in made]) for text in texts]),
        lambda texts: [np.arange(len(text)) == places[tuple(text)] for text in texts],
    )
    script["print_coherence"]({"oracle": oracle}, made)
    assert "| oracle | 100% ± 0% | 100% ± 0% |" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_likelihood_and_sampling_are_measured(decoder, tmp_path, monkeypatch, capsys):
    def script(name, words):
        monkeypatch.setattr(sys, "argv", ["", *words.split(), "--min-tokens", "1"])
        runpy.run_path(str(EXPERIMENTS / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    rows = ({"text": text, "category": text[0]} for text in stories(24))
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = ppl.HTHVAE(decoder, covariates=["category"], **SMALL)
    ppl.fit(model, MeanField(model), ppl.Corpus.read("data.jsonl"), steps=0, out="run")
    words = "run data.jsonl --out a.json --limit 2 --particles 2 --parts ais is laplace"
    assert "| gain over 2 particles |" in (table := script("likelihood", words))
    assert script("likelihood", words) == table
    words = (
        "run data.jsonl --covariate-run run --train data.jsonl --limit 2 --max-length 5 --each 1"
    )
    assert "| real | " in script("sampling", words)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_topics_are_compared_and_checked(decoder, tmp_path, command, monkeypatch, capsys):
    def script(name, words):
        monkeypatch.setattr(sys, "argv", ["", *words.split(), "-k", "2", "--seeds", "2"])
        runpy.run_path(str(EXPERIMENTS / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.setattr(subprocess, "check_output", lambda words: json.dumps(command(*words[3:-1])))
    frame = pd.DataFrame({"text": stories(36), "category": [*"abc"] * 12, "year": range(36)})
    frame = frame.assign(president=frame.year // 3, party=[*"xxxxxxyyyyyyzzzxxx"] * 2)
    frame["sections"] = [[[0, "a"], [at, "b"]] for at in range(1, 37)]
    frame.to_json("data.jsonl", orient="records", lines=True)
    frame[frame.category != "c"].to_json("train.jsonl", orient="records", lines=True)
    words = f"data.jsonl --out a.json --decoder {decoder} --topic-steps 2"
    assert "| 36 | ours |" in (table := script("topics", words)) and "| 36 | NMF |" in table
    assert script("topics", words) == table
    model = ppl.HTHVAE(decoder, **SMALL)
    ppl.Run(model, MeanField(model)).save("run")
    rows = {"sections": "LDA", "intervals": "`effects`", "novelty": "TF-IDF", "junk": "spam"}
    for check, row in rows.items():
        words = f"{check} run data.jsonl --train train.jsonl --rounds 2"
        assert f"| {row} |" in script("topic_checks", words)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_latents_precision_and_a_frozen_encoder(make_pair, encoder, tmp_path, monkeypatch, capsys):
    frame = pd.DataFrame({"text": stories(40), "category": ["a", "b"] * 20})
    frame.to_csv(data := tmp_path / "texts.csv", index=False)
    ppl.Run(*make_pair(ppl.LM)).save(plain := tmp_path / "lm")
    (run := ppl.Run(*make_pair(shaken=True))).save(ours := tmp_path / "ours")
    networks = ["--decoder", run.model.options["decoder"], "--encoder", encoder]
    sizes = ["--limit", 2, "--groups", 1, "--pairs", 1, "--max-length", 4, "--estimator", "is"]
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "experiments")
    for script, words, row in (
        ("latent_use", [data, plain, ours, "--out", tmp_path / "a.json", *sizes], "| `ours` | "),
        ("precision", [ours, data, "--tokens", 3], "| total variation | "),
        ("frozen_encoder", [data, data, *networks, "--steps", 2, "--refine", 1], "| evidence | "),
    ):
        monkeypatch.setattr(sys, "argv", ["", *map(str, words)])
        runpy.run_path(str(folder / f"{script}.py"), run_name="__main__")
        assert row in capsys.readouterr().out
