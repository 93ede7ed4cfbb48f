"""Clocks and gauges, and what needs no model."""

import json
import platform
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import transformers
from sides import MEMORY

import ppl_models as ppl
from ppl_models.hardware import pick_device, pick_precision


def machine(args: Namespace) -> dict[str, Any]:
    """It also copies the texts, so that no measurement has to hold all of DATA."""
    texts = ppl.Corpus.read(args.data)[:20_000].texts
    args.out.with_suffix(".texts").write_text(
        "".join(json.dumps(each) + "\n" for each in texts), encoding="utf-8"
    )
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
        "data": ppl.Corpus(first_texts(args, 1000)).fingerprint[:16],
    }


def first_texts(args: Namespace, count: int) -> list[str]:
    with args.out.with_suffix(".texts").open(encoding="utf-8") as lines:
        return [*map(json.loads, islice(lines, count))]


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
