"""Two processes under torchrun, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import pandas as pd
import pytest
import torch
from runs import own_group, shared_work
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppl_models as ppl
from helpers import byte_tokenizer, same_weights, save_network, snapshot
from ppl_models.train.config import TrainConfig
from ppl_models.train.parallel import as_launched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TORCHRUN = ["torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
TORCHRUN += ["--local-addr", "127.0.0.1"]


def launch(*words):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, "-m", *words],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_two_processes_do_what_one_does(decoder, bert, tmp_path):
    """One test, since starting them is most of its time."""
    (tmp_path / "texts.txt").write_text("\n".join(shared_work.TEXTS))
    for words in (["kill"], []):
        done = launch(*TORCHRUN, shared_work.__file__, decoder, bert, tmp_path, *words)
        assert "SIGKILL" in done.stderr if words else done.returncode == 0, done.stderr
    both = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2)]

    gradients = shared_work.gradients(decoder, bert) | shared_work.latent_gradients(decoder, True)
    gradients["in parts"] = gradients["lm"]
    scores = shared_work.scores(decoder, bert, tmp_path / "one.h5")
    for found in both:
        assert found["resumed"]["stopped by the first"]
        for name, (gradient, record) in gradients.items():
            torch.testing.assert_close(found["gradients"][name][0], gradient, rtol=1e-3, atol=1e-6)
            assert found["gradients"][name][1] == pytest.approx(record, rel=1e-5)
        for name, table in scores.items():
            pd.testing.assert_frame_equal(found["scores"][name], table)
        assert "holds a run already" in found["mistakes"]["taken"]
        for name in ("own data", "own data to score", "own data to encode"):
            assert "in another. Give all of them" in found["mistakes"][name]
    check_resumed(both[1]["resumed"], decoder, tmp_path)
    check_files(tmp_path)
    check_training(*(found["training"] for found in both), tmp_path)
    check_commands(*(found["commands"] for found in both), tmp_path)


def test_a_script_may_start_its_own_group_and_fsdp_holds_one_whole_gradient(tmp_path):
    decoder = save_network(tmp_path / "deep", "gpt2", byte_tokenizer(), num_hidden_layers=4)
    done = launch(*TORCHRUN, own_group.__file__, decoder, tmp_path)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        pd.testing.assert_frame_equal(found["scores"], own_group.scores(decoder))
        assert (found["sum"], found["copied"]) == ([3], [7, 7])
        assert "cannot exchange gradients on cpu" in found["training"]
        assert found["held"] == [1] * 8  # four layers, in two steps
    with h5py.File(tmp_path / "codes.h5") as codes:
        assert len(codes["documents/row"]) == len(shared_work.NEW)


def test_accelerate_launches_a_sharded_and_tracked_training(llama, bert, tmp_path, command):
    """As the manual does. This encoder lacks a pooler, which every process must then make."""
    (texts := tmp_path / "texts.txt").write_text("\n".join(shared_work.TEXTS))
    words = ["train", "ht-hvae", texts, "--decoder", llama, "--encoder", bert, "--steps", "2"]
    words += ["--topic-steps", "0", "--batch-size", "2", "--micro-batch-size", "1"]
    words += ["--precision", "float32"]
    done = launch(
        *("accelerate.commands.launch", "--num_processes", "2", "--main_process_port", "0"),
        *("--use_fsdp", "--fsdp_version", "2", "-m", "ppl_models", *words),
        *("--out", tmp_path / "two", "--track", "tensorboard"),
    )
    assert done.returncode == 0, done.stderr
    command(*words, "--out", tmp_path / "one", "--device", "cpu")
    one, two = (ppl.load(tmp_path / name, device="cpu").history for name in ("one", "two"))
    assert [r["loss"] for r in two] == pytest.approx([r["loss"] for r in one], rel=1e-4)
    steps = [record for record in two if record["split"] == "train"]
    events = EventAccumulator(str(tmp_path / "two/tracked")).Reload()
    logged = events.Scalars(f"{steps[0]['stage']}/train/loss")
    assert [each.value for each in logged] == pytest.approx([r["loss"] for r in steps])


def check_resumed(found, decoder, folder):
    """After a kill, DDP and FSDP end where one process does that was never stopped."""
    alone = shared_work.sharded(decoder)
    wanted = {False: alone, True: alone, "lora": shared_work.sharded(decoder, lora_rank=2)}
    for name, (weights, losses, _) in wanted.items():
        assert found[name][1] == pytest.approx(losses, rel=1e-4)
        torch.testing.assert_close(found[name][0], weights, atol=2e-3, rtol=0)
        assert found[name][2] == {"DTensor" if name else "Parameter"}
    for fsdp in (False, True):
        stored = ppl.load(folder / f"killed {fsdp}", device="cpu")
        assert same_weights(snapshot(stored.model), found[fsdp][0])
    assert "this model has none" in found["no decoder"]


@pytest.mark.parametrize(
    ("variable", "value", "name"),
    [
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", "dynamo_backend"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "gradient_accumulation_steps"),
        ("ACCELERATE_MIXED_PRECISION", "fp8", "mixed_precision"),
        ("ACCELERATE_MIXED_PRECISION", "fp16", "asks for float16"),
        ("FSDP_VERSION", "1", "fsdp_version"),
        ("FSDP_OFFLOAD_PARAMS", "true", "fsdp_offload_params"),
    ],
)
def test_what_is_not_honoured_is_refused(monkeypatch, variable, value, name):
    launched = {"RANK": "0", "WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": "true", variable: value}
    for each in launched.items():
        monkeypatch.setenv(*each)
    with pytest.raises(ppl.InputError, match=name):
        as_launched(TrainConfig.parse({"precision": "float32"}))


def test_accelerates_precision_is_honoured(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert as_launched(TrainConfig.parse({})).precision == "bfloat16"


def check_files(folder):
    with h5py.File(folder / "one.h5") as one, h5py.File(folder / "two.h5") as two:
        assert two["documents/row"][:].tolist() == list(range(len(shared_work.NEW)))
        for name in ("z_t/draws", "z/mean", "sentences/document"):
            assert two[name][:] == pytest.approx(one[name][:], abs=1e-5)


def check_training(first, second, folder):
    for name, (weights, history, trained_on) in first.items():
        assert same_weights(weights, second[name][0]), name
        assert (history, trained_on) == second[name][1:]
    weights, history, trained_on = first["whole"]
    epoch = [r["documents"] for r in history if (r["stage"], r["split"]) == ("decoder", "train")]
    assert sum(epoch) == len(trained_on) == len(shared_work.TEXTS)
    assert history[-1]["documents"] == len(shared_work.NEW)
    assert first["stopped"][1][-1]["step"] == 2
    assert first["resumed"][1] == history
    assert same_weights(snapshot(ppl.load(folder / "cut", device="cpu").model), weights)
    assert len((folder / "whole/metrics.jsonl").read_text().splitlines()) == len(history)


def check_commands(first, second, folder):
    assert second == [(0, ""), (0, ""), (2, "")]
    assert [code for code, _ in first] == [0, 0, 2]
    assert json.loads(first[0][1])["steps"] == 2
    documents = json.loads(first[1][1])["documents"]
    assert documents == len(pd.read_csv(folder / "scores.csv")) == len(shared_work.TEXTS)
