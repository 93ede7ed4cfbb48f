"""`ppl-models demo`"""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ppl_models.analysis import report
from ppl_models.cli.demo_corpus import python_docs
from ppl_models.cli.origins import build_pair
from ppl_models.cli.printing import numbered, table, verdicts
from ppl_models.data.files import OutputFile
from ppl_models.hardware import pick_device
from ppl_models.run.fit import fit
from ppl_models.run.protocol import settings_of
from ppl_models.run.registry import installed_class
from ppl_models.run.run import Run
from ppl_models.run.scores import kl_levels
from ppl_models.seeding import seeded

_PARTICLES = 4
_SCORED, _STUDIED = 40, 200
_SETTINGS = {"rate": 30, "batch_size": 12}  # the paragraphs are short
_SOURCES = (
    "Connect the socket to the server at this host and port. If it times out, close it.",
    "Round the decimal number to the given precision. The exponent decides how many digits remain.",
    "Draw a button in the window. The widget calls its command when the user clicks on it.",
)


def run(given: dict[str, Any]) -> dict[str, Any]:
    model_class = installed_class("model", "ht-hvae")
    options = settings_of(model_class).training.pick(_SETTINGS | given)
    device, seed = pick_device(options.device), options.seed
    page = OutputFile(given["report"], overwrite=False).path if "report" in given else None
    corpus = python_docs()
    train, test = corpus.split(0.97, 0.03)
    print(f"{len(corpus):,} paragraphs of Python's documentation; {len(test)} are held out.")
    with seeded(seed, torch.device("cpu")):
        model, guide = build_pair(model_class, given, train)
    print("Training HT-HVAE: first its latents alone, then with the decoder.")
    trained = fit(model, guide, train, out=given.get("out"), **options.model_dump())
    print("Scoring held-out paragraphs under HT-HVAE, then under the untrained decoder.")
    studied, test = (test[:: max(1, len(test) // most)] for most in (_STUDIED, _SCORED))
    scores = trained.evaluate(test, particles=_PARTICLES, seed=seed)
    plain, _ = build_pair(installed_class("model", "lm"), given, train)
    untrained = Run(plain.to(device)).evaluate(test)
    writing: dict[str, Any] = {"seed": seed, "max_length": 160}
    steered = trained.generate(like=_SOURCES, **writing)
    print("Studying the latents.")
    page = page or (trained.folder or Path(tempfile.mkdtemp(prefix="ppl-models-"))) / "report.html"
    return {
        "verdicts": report(trained, studied, page, seed=seed),
        "report": str(page),
        **scores.to_dict(),
        "untrained_perplexity": untrained.perplexity,
        "texts": trained.generate(2, **writing),
        "steered": [{"source": a, "text": b} for a, b in zip(_SOURCES, steered, strict=True)],
    }


def show(result: dict[str, Any]) -> str:
    n = result["documents"]
    rows = {
        "  the plain decoder, untrained": f"{result['untrained_perplexity']:.1f}",
        "  HT-HVAE": f"{result['perplexity']:.1f}",
    }
    pairs = "\n\n".join(
        numbered([pair["source"]], ["given"]) + "\n" + numbered([pair["text"]], ["wrote"])
        for pair in result["steered"]
    )
    return (
        f"\nPerplexity on {n} held-out paragraphs (lower is better):\n{table(rows)}\n"
        f"KL: {kl_levels(result, n, 'document')}\n\n"
        f"New paragraphs, from the prior:\n\n{numbered(result['texts'])}\n\n"
        "Steering. The decoder sees the given text's latents, and none of its words:\n\n"
        f"{pairs}\n\n{verdicts(result['verdicts'])}\n\nThe whole report is in {result['report']}"
    )
