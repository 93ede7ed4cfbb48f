import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import stories

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(stories(20)))
    return tmp_path / "data.txt"


def test_benchmark_measures_both_sides(tmp_path, data, decoder):
    flags = "--min-tokens 1 --steps 3 --warmup 1 --repeats 1 --sides trainer-tuned command"
    words = [sys.executable, EXPERIMENTS / "benchmark_training.py", data, *flags.split()]
    printed = subprocess.check_output(
        [*words, "--decoder", decoder, "--out", tmp_path / "out.json"]
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert list(results) == ["trainer-tuned", "command"]
    assert all(value > 0 for (run,) in results.values() for value in run.values())
    assert b"| HT-HVAE as the command runs it |" in printed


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
