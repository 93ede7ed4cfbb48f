"""`ppl-models demo`"""

from typing import Any

import torch

from ppl_models.cli.printing import kl_levels, numbered, table
from ppl_models.data.python_docs import python_docs
from ppl_models.hardware import pick_device
from ppl_models.recipes import recipe_named
from ppl_models.runs.fitting import fit
from ppl_models.runs.run import Run
from ppl_models.seeding import seeded
from ppl_models.train.options import Training

_PARTICLES = 4


def run(given: dict[str, Any]) -> dict[str, Any]:
    options = Training.pick(given)
    device = pick_device(options.device)
    corpus = python_docs()
    train, test = corpus.split(0.88, 0.12)
    print(f"{len(corpus)} paragraphs of Python's reference; {len(test)} are held out.")
    with seeded(options.seed, torch.device("cpu")):
        model, guide = recipe_named("ht-hvae").build(given, train)
    print("Training HT-HVAE.")
    trained = fit(model, guide, train, out=given.get("out"), **options.model_dump())
    print("Scoring the held-out paragraphs under HT-HVAE, then under the untrained decoder.")
    scores = trained.evaluate(test, particles=_PARTICLES, seed=options.seed)
    plain, _ = recipe_named("lm").build(given, train)
    untrained = Run(plain.to(device)).evaluate(test)
    texts = trained.generate(3, seed=options.seed, max_length=256)
    return {**scores.to_dict(), "untrained_perplexity": untrained.perplexity, "texts": texts}


def show(result: dict[str, Any]) -> str:
    n = result["documents"]
    rows = {
        "  the plain decoder, untrained": f"{result['untrained_perplexity']:.1f}",
        "  HT-HVAE": f"{result['perplexity']:.1f}",
    }
    return (
        f"\nPerplexity on {n} held-out paragraphs (lower is better):\n{table(rows)}\n"
        f"KL: {kl_levels(result['kl_global'] / n, result['kl_local'] / n)}\n\n"
        f"New paragraphs, from the prior:\n\n{numbered(result['texts'])}"
    )
