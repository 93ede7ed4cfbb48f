"""What is measured, at what size, and which figures are set against each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

SPEED, MS, SECONDS = "tokens a second", "ms a step", "seconds"
MEMORY, PADDING, LENGTH = "peak memory, GB", "padding, %", "tokens a text"
DIGITS = {SPEED: 0, MS: 1, SECONDS: 2, PADDING: 1, LENGTH: 0, MEMORY: 2}

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"batch_size": 2, "steps": 1, "scored": 1, "texts": 2, "length": 4, "corpus": 10},
    "cpu": {"batch_size": 4, "steps": 5, "scored": 1, "texts": 32, "length": 100, "corpus": 20_000},
    "gpu": {
        "batch_size": 32,
        "steps": 100,
        "scored": 100,
        "texts": 64,
        "length": 256,
        "corpus": 20_000,
    },
}


class Side(NamedTuple):
    label: str
    function: str  # module.name, of (args, **options) -> figures
    options: Mapping[str, Any] = {}
    keeps_memory: bool = False  # the allocator's setting, as the command has it
    is_before: bool = False  # it runs the earlier version that --before names


def before(side: Side) -> Side:
    return side._replace(label=f"{side.label}, in the earlier version", is_before=True)


TUNED = "the same, with our allocator setting"
GROUPED = {"by_length": True}
TRAIN = Side("HT-HVAE by the command", "public.decoder_stage", {}, True)
FIRST = Side("HT-HVAE's first stage", "public.first_stage", {}, True)
SCORE = Side("the command, 32 particles", "scoring.ours", {}, True)
GENERATE = Side("HT-HVAE by the command", "generating.ours", {}, True)
ANNEAL = Side("200 documents of a small model", "small.annealing")
LIKELIHOOD = Side("annealing two abstracts", "public.likelihood", {}, True)
PREPARE = Side("`prepare`", "public.prepare", {"times": 1})
LIMIT = Side("`evaluate --limit 1`", "public.limit", {"times": 1})
POSTERIOR = Side("`posterior` of 5,000 documents", "public.posterior")
ANALYZE = Side("`analyze` of 8 documents of 330 sentences", "public.analyze")
BENCHMARKS = {
    "training": {
        "trainer": Side("`Trainer`, as it comes", "training.trainer"),
        "tuned": Side(f"{TUNED} and our batches", "training.trainer", GROUPED, True),
        "train": TRAIN,
        "fit": Side("HT-HVAE by `ppl.fit`", "public.decoder_stage"),
        "train before": before(TRAIN),
    },
    "first stage": {"first": FIRST, "first before": before(FIRST)},
    "overhead": {
        "bare": Side("a step without the decoder", "training.ours", {}, True),
        "bare plain": Side("in plain torch", "training.without_pyro", {}, True),
    },
    "small model": {
        "prodlda": Side("ProdLDA by `ppl.fit`", "small.by_fit"),
        "prodlda svi": Side("by stock `SVI` with `pyro.optim.Adam`", "small.by_svi"),
    },
    "annealing": {"anneal": ANNEAL, "anneal before": before(ANNEAL)},
    "scoring": {
        "importance": Side("`pyro.infer.Importance`, 32 particles", "scoring.pyros"),
        "evaluate": SCORE,
        "evaluate before": before(SCORE),
    },
    "likelihood": {
        "text": LIKELIHOOD,
        "text before": before(LIKELIHOOD),
        "one": Side("one particle", "public.likelihood", {"estimator": "is", "particles": 1}, True),
        "many": Side("1,024", "public.likelihood", {"estimator": "is", "particles": 1024}, True),
    },
    "generating": {
        "theirs": Side("transformers' `generate`", "generating.theirs"),
        "generate": GENERATE,
        "float32": Side("the same in float32", "generating.ours", {"precision": "float32"}, True),
        "generate before": before(GENERATE),
    },
    "norbert": {
        "bert": Side("`Trainer`, on the weights that 1-Deep trains", "filling.trainer"),
        "tuned bert": Side(f"{TUNED} and our batches", "filling.trainer", GROUPED, True),
        "deep": Side("1-Deep by the command", "filling.ours", {}, True),
    },
    "corpus": {
        "prepare": PREPARE,
        "prepare before": before(PREPARE),
        "prepare 10": Side("`prepare`, ten times the documents", "public.prepare", {"times": 10}),
        "limit": LIMIT,
        "limit before": before(LIMIT),
        "limit 10": Side("the same, of ten times the documents", "public.limit", {"times": 10}),
    },
    "posterior": {"posterior": POSTERIOR, "posterior before": before(POSTERIOR)},
    "memory": {"analyze": ANALYZE, "analyze before": before(ANALYZE)},
}


class Ratio(NamedTuple):
    work: str
    ours: str
    peer: str
    peer_in_words: str
    figure: str = SPEED


BEFORE = "the earlier version"
RATIOS = [
    Ratio("Training with the decoder", "train", "trainer", "`Trainer`"),
    Ratio("Training with the decoder", "train", "trainer", "`Trainer`", MEMORY),
    Ratio("Training with the decoder", "train", "tuned", "a tuned `Trainer`"),
    Ratio("Training with the decoder", "train", "train before", BEFORE),
    Ratio("The same by `ppl.fit`", "fit", "train", "the command"),
    Ratio("The first stage", "first", "first before", BEFORE),
    Ratio("A step without the decoder", "bare", "bare plain", "plain torch", MS),
    Ratio("A step of ProdLDA", "prodlda", "prodlda svi", "stock `SVI`", MS),
    Ratio("Annealing a small model", "anneal", "anneal before", BEFORE, SECONDS),
    Ratio("Annealing two abstracts", "text", "text before", BEFORE, SECONDS),
    Ratio("1,024 particles for the same", "many", "one", "one particle", SECONDS),
    Ratio("Importance sampling", "evaluate", "importance", "Pyro's `Importance`"),
    Ratio("Importance sampling", "evaluate", "evaluate before", BEFORE),
    Ratio("Generating in float32", "float32", "theirs", "transformers' `generate`"),
    Ratio("Generating in float32", "float32", "generate before", BEFORE),
    Ratio("Generating by default", "generate", "float32", "ours in float32"),
    Ratio("Training 1-Deep", "deep", "bert", "`Trainer`"),
    Ratio("Training 1-Deep", "deep", "tuned bert", "a tuned `Trainer`"),
    Ratio("`prepare`", "prepare", "prepare before", BEFORE, SECONDS),
    Ratio("`prepare`, ten times the data", "prepare 10", "prepare", "a tenth of it", SECONDS),
    Ratio("`evaluate --limit 1`", "limit", "limit before", BEFORE, SECONDS),
    Ratio("The same, ten times the data", "limit 10", "limit", "a tenth of it", SECONDS),
    Ratio("`posterior`, 5,000 documents", "posterior", "posterior before", BEFORE, SECONDS),
    Ratio("`posterior`, 5,000 documents", "posterior", "posterior before", BEFORE, MEMORY),
    Ratio("`analyze`, long documents", "analyze", "analyze before", BEFORE, MEMORY),
]
