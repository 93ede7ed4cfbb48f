"""Whether each run uses its latents, and what its likelihood is beside the plain decoder's.

    python experiments/latent_use.py DATA LM_RUN RUN [RUN ...] --out results.json

DATA is held-out text. A run that --out has already, by its folder's name, is not measured again.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from steering import source_first, tf_idf

import ppl_models as ppl
from ppl_models.analysis.sampling import Mean
from ppl_models.cli.printing import markdown
from ppl_models.run.intervals import perplexity_ratio
from ppl_models.run.registry import find_class

GROUP, STOPS, KEPT = 32, 5, 20
COLUMNS = {
    "minutes": "{minutes:.0f}",
    "perplexity": "{perplexity:.1f}",
    "bits per byte": "{bits_per_byte:.3f}",
    "divided by `{}`'s": "{ratio[0]:.3f} ({ratio[1]:.3f} to {ratio[2]:.3f})",
    "KL": "{kl:.1f}",
    "guide from the posterior": "{gap}",
    "mutual information": "{information:.1f}",
    "active units": "{active} of {units}",
    "source-first": "{source_first:.0%}",
    "interpolation": "{leanings[0]:+.2f}, {leanings[2]:+.2f}, {leanings[4]:+.2f}",
}


def trained_for(run: ppl.Run) -> dict[str, Any]:
    steps = [record for record in run.history if record["split"] == "train"]
    stages = [record["stage"] for record in steps]
    return {
        "steps": {stage: stages.count(stage) for stage in dict.fromkeys(stages)},
        "minutes": round(sum(record["seconds"] for record in steps) / 60, 1),
    }


def steering(run: ppl.Run, corpus: ppl.Corpus, args: argparse.Namespace) -> dict[str, Any]:
    """`leanings`: at each stop between two texts, the cosine to the end less that to the start."""
    vectors, sources = tf_idf(corpus.texts), corpus[: GROUP * args.groups]
    written = run.generate(like=sources, seed=0, max_length=args.max_length)
    paths, leanings = [], []
    for pair in range(args.pairs):
        ends = corpus[2 * pair : 2 * pair + 2]
        paths.append(run.interpolate(*ends, n=STOPS, seed=pair, max_length=args.max_length))
        leanings.append(vectors(paths[-1]) @ np.diff(vectors(ends.texts), axis=0)[0])
    found = {
        "source_first": source_first(vectors(sources.texts), vectors(written), GROUP),
        "texts": len(sources),
        "written": written[:KEPT],
    }
    if paths:
        found |= {"leanings": np.mean(leanings, 0).round(3).tolist(), "path": paths[0]}
        found |= {"prior": run.generate(3, seed=0, max_length=args.max_length)}
    return found


def measure(run: ppl.Run, corpus: ppl.Corpus, args: argparse.Namespace) -> dict[str, Any]:
    found = trained_for(run)
    if run.model.has_latents and args.groups:
        found |= steering(run, corpus, args)
    if not isinstance(run.model, ppl.ARAE):
        is_annealed = isinstance(run.model, ppl.TextVAE) and args.estimator is None
        particles = None if is_annealed else args.particles
        scores = run.evaluate(corpus[: args.limit], estimator=args.estimator, particles=particles)
        table = scores.per_document[["tokens", "log_likelihood"]].round(2)
        found |= {"perplexity": scores.perplexity, "documents": table.to_dict("list")}
        found |= {"bits_per_byte": scores.bits_per_byte}
        if scores.kl:
            found |= {"kl": sum(scores.kl.values()) / scores.documents}
        if scores.kl and scores.estimator == "ais":
            found |= {"gap": str(Mean.of(scores.per_document.eval("log_likelihood - elbo")))}
    if (
        run.guide is not None and args.studied
    ):  # the information and the units are those of the fullest site
        study = ppl.analysis.collapse(run, corpus[: args.studied], decoded=2)
        level = max(study.levels.values(), key=lambda each: each.kl.value)
        found |= {"kl": study.rate.value, "information": level.information}
        found |= {"ceiling": level.ceiling, "active": level.active, "units": level.dimensions}
    return found


def table(results: dict[str, dict[str, Any]]) -> str:
    """The ratio is to the first run's perplexity, with a paired 95% interval."""
    first = next((name for name, each in results.items() if "documents" in each), "")
    plain = results[first]["documents"] if first else None

    def row(name: str, found: dict[str, Any]) -> list[str]:
        if (own := found.get("documents", plain)) is not plain and own["tokens"] == plain["tokens"]:
            columns = (own["log_likelihood"], plain["log_likelihood"], own["tokens"])
            found = found | {"ratio": perplexity_ratio(*map(np.array, columns), 0)}

        def cell(layout: str) -> str:
            try:
                return layout.format(**found)
            except KeyError:
                return ""

        return [f"`{name}`", *map(cell, COLUMNS.values())]

    columns = zip(
        ["run", *(each.format(first) for each in COLUMNS)],
        *(row(*each) for each in results.items()),
        strict=True,
    )
    header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
    return markdown(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("runs", type=Path, nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=200, help="documents for the perplexity")
    parser.add_argument("--estimator", help="if not each model's default")
    parser.add_argument("--particles", type=int, help="of importance sampling")
    parser.add_argument("--groups", type=int, default=10, help=f"of {GROUP} texts")
    parser.add_argument("--pairs", type=int, default=20, help="to interpolate between")
    parser.add_argument("--studied", type=int, default=500, help="documents for `collapse`")
    parser.add_argument("--model", help="FILE.py:Class, for runs of a model of your own")
    parser.add_argument("--max-length", type=int, default=40)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*had not ended")
    corpus = ppl.Corpus.read(args.data)
    # A file's neighbours are often alike, as SNLI's are, and would share a group or a pair.
    corpus = corpus.take(np.random.default_rng(0).permutation(len(corpus)))

    def kept() -> dict[str, Any]:
        return json.loads(args.out.read_text(encoding="utf-8")) if args.out.exists() else {}

    for folder in args.runs:
        if folder.name not in kept():
            found = measure(
                ppl.load(folder, model=args.model and find_class("model", args.model)), corpus, args
            )
            args.out.write_text(json.dumps(kept() | {folder.name: found}) + "\n", encoding="utf-8")
    print(table(kept()))


if __name__ == "__main__":
    main()
