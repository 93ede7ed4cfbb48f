"""The tables of the results pages, from the files that the experiments stored.

A .md file in results/ is a table as its script printed it. The others are made here from JSON.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import latent_use
import likelihood
import numpy as np
import topics

from ppl_models.cli.printing import markdown
from ppl_models.run.intervals import perplexity_ratio

HERE = Path(__file__).parent
RESULTS = HERE / "results"


def stored(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def ratio(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    columns = (ours["log_likelihood"], theirs["log_likelihood"], ours["tokens"])
    return "{:.3f} ({:.3f} to {:.3f})".format(*perplexity_ratio(*map(np.array, columns), 0))


def annealing() -> str:
    rows = {
        "perplexity by ais": "perplexity by annealing",
        "perplexity by is": "perplexity by importance sampling, 32 particles",
        "gain over 32 particles": "annealing's gain over those particles",
        "a document's standard error": "annealing's standard error for one document",
        "the bracket's width": "the width between the lower and the upper bound",
        "Laplace from the posterior": "KL from `Laplace` to the posterior",
        "the guide from the posterior": "KL from the trained guide to the posterior",
    }
    both = [likelihood.summary(stored(name), 32) for name in ("likelihood", "likelihood-rate-140")]
    cells = ([words, *(each[key] for each in both)] for key, words in rows.items())
    return markdown(["", "`distilgpt2`", "`--rate 140`"], cells)


def papers_rows() -> str:
    rows = {
        "lm": "`lm`",
        "lm-with-n-grams-and-a-cache": "`lm`, interpolated with n-grams and a cache",
        "ht-hvae": "HT-HVAE",
        "ht-hvae-seed-1": "HT-HVAE, with a second seed",
        "ht-hvae-with-n-grams-and-a-cache-refined": "HT-HVAE, interpolated alike and refined",
        "ht-vae": "HT-VAE",
        "ht-hvae-the-paper-s-recipe": "HT-HVAE, `--preset paper --topic-steps 0`",
        "hierarchical-encoder": "HT-HVAE with the hierarchical Transformer encoder",
        "flat-encoder": "HT-HVAE with a flat Transformer encoder",
    }
    folder = HERE / "ht_hvae" / "cpu" / "results"
    found = {
        name: json.loads((folder / f"{name}.json").read_text(encoding="utf-8")) for name in rows
    }

    def cells(name: str) -> list[str]:
        own, plain = found[name]["likelihood"], found["lm"]["likelihood"]
        kl = sum(np.mean(own.get(key, 0)) for key in ("kl_global", "kl_local"))
        bleu = [each for each in found[name].get("writing", ()) if each["temperature"] == 1]
        return [
            rows[name],
            f"{np.exp(-sum(own['log_likelihood']) / sum(own['tokens'])):.1f}",
            "" if name == "lm" else ratio(own, plain),
            f"{kl:.1f}" if kl else "",
            *(f"{bleu[0][key]:.3f}" if bleu else "" for key in ("bleu_4", "self_bleu_4")),
        ]

    header = ["model", "perplexity", "divided by `lm`'s", "KL", "BLEU-4", "self-BLEU-4"]
    return markdown(header, map(cells, rows))


def speed(name: str = "benchmark") -> str:
    sys.path.append(str(HERE / "benchmark"))
    header, *rows = runpy.run_path(str(HERE / "benchmark" / "run.py"))["ratios"](
        stored(name)["results"]
    )
    return markdown(header, rows)


MADE = {"annealing": annealing, "the paper's rows": papers_rows, "speed": speed}
MADE["topics"] = lambda: topics.table(stored("topics"))
MADE["one pass"] = lambda: speed("one-pass")
MADE["many documents"] = lambda: speed("many-documents")


def table(name: str) -> str:
    if name in MADE:
        return MADE[name]()
    if name.startswith("latents-"):
        return latent_use.table(stored(name))
    return (RESULTS / f"{name}.md").read_text("utf-8")
