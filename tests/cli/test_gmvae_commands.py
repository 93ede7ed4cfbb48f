from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import ppl_models as ppl
from helpers import blobs, same_weights, snapshot
from ppl_models.cli.main import main
from ppl_models.guides import GMVAEGuide

SMALL = ["--components", 4, "--hidden", 16, "--batch-size", 50]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", blobs(400)[0])
    with h5py.File("x.h5", "w") as file:
        file["x"], file["h"] = blobs(400)[0], blobs(400)[1][:, None]


def test_train_evaluate_and_compare(command, capsys):
    trained = command("train", "gmvae", "x.npy", *SMALL, "--epochs", 1, "--out", "four")
    assert (trained["tokens"], trained["valid_documents"]) == (380, 20)
    command("train", "gmvae", "x.h5", "--dataset", "x", *SMALL, "--components", 1, "--out", "one")
    words = ["evaluate", "four", "x.npy", "--limit", "99", "--against", "one", "--out", "rows.csv"]
    scores = command(*words)
    assert scores["log_likelihood"] == ppl.load("four").evaluate(blobs(400)[0][:99]).log_likelihood
    assert 1 < scores["against"]["interval"][0] < scores["against"]["difference"]
    assert len(Path("rows.csv").read_text().splitlines()) == 100
    assert main([*words, "--overwrite"]) == 0
    assert "components in use   4" in capsys.readouterr().out
    command("train", "gmvae", "x.npy", "--from", "four", "--freeze-model", "--out", "refit")
    assert len(command("compare", "four", "refit", "x.npy", "--limit", 5)["guides"]) == 2


def test_a_conditional_run(command):
    both = ["train", "gmvae", "x.npy", "--condition", "x.npy", "--valid", "x.npy", "--out", "both"]
    assert "no conditions for --valid" in command(*both, fails=True)
    command("train", "gmvae", "x.h5", "--condition", "h", "--conditioning", "a", "--out", "run")
    assert ppl.load("run").model.h_for_w == 1
    assert command("evaluate", "run", "x.h5", "--condition", "h", "--limit", 3)["documents"] == 3


def test_resuming_ends_as_if_it_had_never_stopped():
    def crash(record):
        if record["step"] == 12:
            raise MemoryError

    def fit(out, **more):
        with torch.random.fork_rng():
            model = ppl.GMVAE(8, hidden=16)
            guide = GMVAEGuide(model)
        settings = {"steps": 20, "batch_size": 50, "save_every": 5, "progress": False}
        return ppl.fit(model, guide, ppl.Vectors.read("x.npy"), out=out, **settings, **more)

    with pytest.raises(MemoryError):
        fit("stopped", callbacks=[crash])
    assert same_weights(snapshot(fit("whole").model), snapshot(fit("stopped", resume=True).model))


def test_mistakes(command):
    train = ["train", "gmvae", "x.npy", "--steps", 1, "--out", "run"]
    for flags, message in {
        ("--rate", 5): "rate is not a setting",
        ("--decoder", "gpt2"): "decoder is not a setting",
        ("--max-tokens", 5): "max_tokens is not a setting",
        ("--conditioning", "a"): "pass --condition",
        ("--guide", "flow"): "not a guide for GMVAE",
    }.items():
        assert message in command(*train, *flags, fails=True)
    command(*train)
    assert "cannot generate" in command("generate", "run", fails=True)
    assert "SMC" in command("evaluate", "run", "x.npy", "--estimator", "smc", fails=True)
    assert "text_field" in command("evaluate", "run", "x.npy", "--text-field", "a", fails=True)
    assert "These have 1 dim" in command("evaluate", "run", "x.h5", "--dataset", "h", fails=True)
