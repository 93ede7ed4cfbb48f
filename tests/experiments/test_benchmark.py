import json
import os
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

import ppl_models as ppl
from helpers import batch_of, stories

SCRIPTS = Path(__file__).parents[2] / "experiments" / "benchmark"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


def test_every_side_is_measured_once_and_set_against_its_peer(
    tmp_path, decoder, bert, monkeypatch, capsys
):
    run, sides = import_module("run"), import_module("sides")
    (data := tmp_path / "data.txt").write_text("\n".join(stories(40)))
    words = [data, "--out", tmp_path / "out.json", "--preset", "smoke", "--repeats", 1]
    words += ["--decoder", decoder, "--encoder", bert]
    monkeypatch.setattr(sys, "argv", ["", *map(str, words)])
    monkeypatch.setattr(import_module("training"), "BARE_STEPS", 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.getenv("CUDA_VISIBLE_DEVICES", "0"))
    monkeypatch.setattr(run, "apart", apart := mock.Mock(wraps=run.measure))
    for _ in range(2):
        run.main()
        printed = capsys.readouterr().out
        assert all(
            f"| {each.work} |" in printed for each in sides.RATIOS if "before" not in each.peer
        )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [*results] == [k for own in sides.BENCHMARKS.values() for k in own if "before" not in k]
    assert apart.call_count == len(results) + 2  # the machine is asked each time
    tokens = {
        key: each[sides.SPEED] * each[sides.MS]
        for key, (each,) in results.items()
        if sides.MS in each and sides.SPEED in each
    }
    assert [tokens["tuned"], tokens["fit"]] == pytest.approx([tokens["train"]] * 2)
    assert tokens["tuned bert"] == pytest.approx(tokens["deep"])


def test_a_side_runs_in_another_process():
    side = import_module("sides").Side("", "builtins.eval")
    assert import_module("run").apart(side, "__import__('os').getppid()") == os.getpid()


def test_a_ratio_is_the_median_of_its_repeats(capsys):
    sides = import_module("sides")
    ours, peer = ([{sides.SPEED: v} for v in each] for each in ([10, 28, 90], [10, 20, 30]))
    import_module("run").report({"float32": ours, "theirs": peer})
    assert (
        "| 28 (10 to 90) | transformers' `generate` | 1.40 (1.00 to 3.00) |"
        in capsys.readouterr().out
    )


def test_the_loss_in_plain_torch_is_the_elbo(make_pair):
    model, guide = make_pair(shaken=True)
    batch, losses = batch_of(model, stories(4)), []
    plain = import_module("training").plain_loss
    for loss in (ppl.ELBO().differentiable_loss, lambda *given: plain(*given, model.decoder)):
        torch.manual_seed(0)
        losses.append(loss(model, guide, batch).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
