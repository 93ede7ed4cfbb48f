import multiprocessing
import signal
from importlib.metadata import entry_points

import numpy as np
import pytest
from cli import killing

import ppl_models as ppl
from helpers import blobs, same_weights, snapshot, stories
from ppl_models.train.weights import joined

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX")


def test_a_run_of_each_kind_that_is_killed_while_saving_ends_with_the_same_weights(
    tmp_path, command, decoder, encoder, bert
):
    """One test, so that its processes are forked from one that has imported everything."""
    context = multiprocessing.get_context("forkserver")
    networks = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "bert")]
    context.set_forkserver_preload(
        [*(each.module for each in entry_points(group="ppl_models.models")), *networks]
    )
    (texts := tmp_path / "a.txt").write_text("\n".join(stories(30)))
    np.save(vectors := tmp_path / "a.npy", blobs(200)[0])
    over, layer = [texts, "--decoder", decoder], ["--hidden", 8, "--components", 2]
    filler = [texts, *layer, "--first-steps", 2, "--gmvae-steps", 2]
    flags = {
        "ht-hvae": [*over, "--topic-steps", 2, "--dropout", 0.1],
        "ht-vae": [*over, "--preset", "paper", "--encoder-width", 8],
        "lm": over,
        "optimus": [*over, "--encoder", encoder],
        "hvae": [*over, "--lstm-width", 8, "--encoder-width", 8],
        "arae": [*over, "--lstm-width", 8],
        "gmvae": [vectors, *layer],
        "norbert": [*filler, "--encoder", bert],
        "seq2seq": [*filler, "--lstm-width", 8],
    }
    for kind in flags:
        killed, whole = tmp_path / f"{kind} killed", tmp_path / kind
        words = ["train", kind, *flags[kind], "--steps", 5, "--batch-size", 8, "--device", "cpu"]
        saving = [*map(str, [*words, "--save-every", 1, "--out", killed])]
        process = context.Process(target=killing.run, args=(saving, 7))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL, kind
        assert 1 <= ppl.load(killed).history[-1]["step"] <= 3, kind
        command(*words, "--out", killed, "--resume")
        command(*words, "--out", whole)
        runs = (ppl.load(folder, device="cpu") for folder in (killed, whole))
        assert same_weights(*(snapshot(joined(run.model, run.guide)) for run in runs)), kind
