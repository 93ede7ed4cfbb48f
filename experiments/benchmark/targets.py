"""What is measured, at what size, and what it should come to."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

SPEED, GFLOPS, MS, SECONDS = "tokens a second", "GFLOP/s", "ms a step", "seconds"
MEMORY, PADDING, LENGTH = "peak memory, GB", "padding, %", "tokens a text"
DIGITS = {SPEED: 0, GFLOPS: 1, MS: 1, SECONDS: 2, PADDING: 1, LENGTH: 0, MEMORY: 2}

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"batch_size": 2, "steps": 1, "scored": 1, "texts": 2, "length": 4}
    | {"matrix": 16, "corpus": 10},
    "cpu": {"batch_size": 8, "steps": 5, "scored": 2, "texts": 64, "length": 256}
    | {"matrix": 4096, "corpus": 20_000},
    "gpu": {"batch_size": 32, "steps": 100, "scored": 100, "texts": 64, "length": 256}
    | {"matrix": 8192, "corpus": 20_000},
}


class Side(NamedTuple):
    label: str
    function: str  # module.name, of (args, **options) -> figures
    options: Mapping[str, Any] = {}
    keeps_memory: bool = False  # the allocator's setting, as the command has it


TUNED = "the same, with our allocator setting"
GROUPED = {"by_length": True}
BENCHMARKS = {
    "training": {
        "trainer": Side("`Trainer`, as it comes", "training.trainer"),
        "tuned": Side(f"{TUNED} and our batches", "training.trainer", GROUPED, True),
        "fit": Side("HT-HVAE by `ppl.fit`", "training.ours"),
        "train": Side("HT-HVAE by the command", "training.ours", {}, True),
        "plain": Side("the same, with its loss in plain torch", "training.without_pyro", {}, True),
        "frozen": Side("the command, embeddings frozen", "training.ours", {"frozen": True}, True),
        "matmul": Side("a large `torch.matmul`", "probes.matmul", {}, True),
    },
    "overhead": {
        "bare": Side("a step without the decoder", "training.ours", {"bare": True}, True),
        "bare plain": Side("in plain torch", "training.without_pyro", {"bare": True}, True),
    },
    "scoring": {
        "importance": Side("`pyro.infer.Importance`, 32 particles", "scoring.pyros"),
        "tuned importance": Side(TUNED, "scoring.pyros", {}, True),
        "Run.evaluate": Side("`Run.evaluate`, 32 particles", "scoring.ours"),
        "more particles": Side("`Run.evaluate`, 96", "scoring.ours", {"particles": 96}),
        "evaluate": Side("the command, 32", "scoring.ours", {}, True),
    },
    "writing": {
        "theirs": Side("transformers' `generate`", "generating.theirs"),
        "tuned theirs": Side(TUNED, "generating.theirs", {}, True),
        "Run.generate": Side("HT-HVAE by `Run.generate`", "generating.ours"),
        "generate": Side("HT-HVAE by the command", "generating.ours", {}, True),
    },
    "norbert": {
        "whole bert": Side("`Trainer`, on all weights", "filling.trainer", {"frozen": False}),
        "bert": Side("`Trainer`, on those that 1-Deep trains", "filling.trainer"),
        "tuned bert": Side(f"{TUNED} and our batches", "filling.trainer", GROUPED, True),
        "deep": Side("1-Deep by the command", "filling.ours", {}, True),
    },
    "corpus": {
        "prepare": Side("`prepare`", "corpora.prepare", {"times": 1}),
        "start": Side("to the first step", "corpora.start", {"times": 1}, True),
        "prepare 10": Side("`prepare`, ten times the documents", "corpora.prepare", {"times": 10}),
        "start 10": Side("to the first step on those", "corpora.start", {"times": 10}, True),
    },
    "help": {
        "help": Side("`--help`", "probes.command", {"words": ["train", "--help"]}),
        "typo": Side("a mistyped flag", "probes.command", {"words": ["generate", "a", "--sed"]}),
    },
}


class Target(NamedTuple):
    label: str
    sides: tuple[str, ...]
    value: Callable[..., float]  # of one repeat's figures for each side
    bound: float
    at_most: bool = False
    digits: int = 2


def ratio(figure: str) -> Callable[..., float]:
    return lambda ours, theirs: ours[figure] / theirs[figure]


TARGETS = [
    Target("training: speed over `Trainer`'s", ("train", "trainer"), ratio(SPEED), 1.5),
    Target("training: memory over `Trainer`'s", ("train", "trainer"), ratio(MEMORY), 0.6, True),
    Target("training: speed over the tuned `Trainer`'s", ("train", "tuned"), ratio(SPEED), 1),
    Target("training: operations over `matmul`'s", ("train", "matmul"), ratio(GFLOPS), 0.7),
    # Whole steps differ from one process to the next by more than this.
    Target(
        "Pyro's share of a step",
        ("bare", "bare plain", "train"),
        lambda bare, plain, whole: (bare[MS] - plain[MS]) / whole[MS],
        0.03,
        True,
        3,
    ),
    Target("scoring: speed over Pyro's", ("Run.evaluate", "importance"), ratio(SPEED), 1.5),
    Target(
        "scoring: memory at 96 particles over 32",
        ("more particles", "Run.evaluate"),
        ratio(MEMORY),
        1.05,
        True,
    ),
    Target("writing: speed over `generate`'s", ("Run.generate", "theirs"), ratio(SPEED), 1.5),
    Target("1-Deep: speed over `Trainer`'s", ("deep", "bert"), ratio(SPEED), 1.2),
    *(
        Target(
            f"{name}, ten times the documents: {what}",
            (f"{name} 10", name),
            ratio(figure),
            most,
            True,
        )
        for name in ("prepare", "start")
        for what, figure, most in (("time", SECONDS, 11), ("memory", MEMORY, 1.5))
    ),
    Target("`--help`, seconds", ("help",), lambda ours: ours[SECONDS], 0.3, True),
    Target("a mistyped flag, seconds", ("typo",), lambda ours: ours[SECONDS], 0.3, True),
]
