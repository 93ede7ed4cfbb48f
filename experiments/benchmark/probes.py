"""Clocks and gauges, and what needs no model."""

import platform
import resource
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from targets import GFLOPS, MEMORY, SECONDS

from ppl_models.data.config import ReadConfig
from ppl_models.data.corpus import Corpus, stream
from ppl_models.data.document import Document
from ppl_models.hardware import pick_device, pick_precision


def machine(args: Namespace) -> dict[str, Any]:
    device = pick_device(args.device)
    on_gpu = device.type == "cuda"
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device)
        if on_gpu
        else torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "precision": str(pick_precision(args.precision, device)).removeprefix("torch."),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "data": Corpus(first_texts(args, 1000)).fingerprint[:16],
    }


def first_texts(args: Namespace, count: int) -> list[str]:
    every = stream(Path(args.data), ReadConfig.parse({}))
    return list(islice((each.text for each in every if isinstance(each, Document)), count))


def now(args: Namespace) -> float:
    if args.device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed(args: Namespace, work: Callable[[], Any]) -> tuple[Any, float]:
    began = now(args)
    return work(), now(args) - began


def peak(device: str) -> dict[str, float]:
    """The GPU's own, or else all that the process has held."""
    if device.startswith("cuda"):
        return {MEMORY: torch.cuda.max_memory_allocated() / 1e9}
    unit = 1 if sys.platform == "darwin" else 1024
    return {MEMORY: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def matmul(args: Namespace) -> dict[str, float]:
    dtype = getattr(torch, args.precision)
    square = torch.randn(args.matrix, args.matrix, dtype=dtype, device=args.device)
    best = min(timed(args, lambda: square @ square)[1] for _ in range(5))
    return {GFLOPS: 2 * args.matrix**3 / best / 1e9}


def command(args: Namespace, words: list[str]) -> dict[str, float]:
    def run() -> None:
        done = subprocess.run([sys.executable, "-m", "ppl_models", *words], capture_output=True)
        assert done.returncode in (0, 2), done.stderr

    return {SECONDS: statistics.median(timed(args, run)[1] for _ in range(5))}
