"""Annealing beside importance sampling, on the same documents and in one run.

    python experiments/likelihood.py RUN TEST --out results.json

For each document it runs annealing with two seeds and importance sampling in turn, so that a drift
in the machine's speed affects them alike. Run nothing else beside it. It then measures the guides'
distances from the posterior, and the bracket. Each result is saved when it is known.
"""

import argparse
import json
import math
import time
import warnings
from pathlib import Path

import pandas as pd

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory
from ppl_models.analysis.sampling import Mean
from ppl_models.cli.printing import markdown

QUIET = {"progress": False}


def measures(run: ppl.Run, particles: int) -> dict:
    laplace = ppl.Run(run.model, ppl.guides.Laplace(run.model))
    return {
        "ais": lambda one: run.evaluate(one, **QUIET),
        "is": lambda one: run.evaluate(one, estimator="is", particles=particles, **QUIET),
        "seed 1": lambda one: run.evaluate(one, seed=1, **QUIET),
        "laplace": lambda one: laplace.evaluate(one, estimator="is", particles=2, **QUIET),
    }


def summary(saved: dict, particles: int) -> dict[str, str]:
    tables = {name: pd.DataFrame(rows) for name, rows in saved.items()}
    rows = {}
    for name in sorted(("ais", "is") & tables.keys()):
        own = tables[name]
        rows[f"perplexity by {name}"] = (
            f"{math.exp(-own.log_likelihood.sum() / own.tokens.sum()):.2f}"
        )
        rows[f"median ESS by {name}"] = f"{own.ess.median():.1f}, with {own.loose.sum()} loose"
    if (ais := tables.get("ais")) is None:
        return rows
    rows["a document's standard error"] = f"{(ais.log_likelihood_se**2).mean() ** 0.5:.2f}"
    rows["the guide from the posterior"] = str(Mean.of(ais.log_likelihood - ais.elbo))
    if (plain := tables.get("is")) is not None:
        gap = ais.log_likelihood - plain.elbo
        rows[f"gain over {particles} particles"] = str(
            Mean.of(ais.log_likelihood - plain.log_likelihood)
        )
        rows["the guide from the posterior, by its plain draws"] = str(Mean.of(gap))
        rows["seconds a document"] = f"{ais.seconds.mean():.1f} and {plain.seconds.mean():.1f}"
        rows["time over importance sampling's"] = f"{ais.seconds.sum() / plain.seconds.sum():.2f}"
        # For log-normal weights, the KL is the same both ways, and importance sampling needs about
        # its exponential in particles (Chatterjee and Diaconis, 2018).
        rows["particles that it would need"] = f"{math.exp(gap.median()):.0e}"
    if "seed 1" in tables:
        apart = ais.log_likelihood - tables["seed 1"].log_likelihood
        rows["two seeds apart: root mean square"] = f"{(apart**2).mean() ** 0.5:.2f}"
        rows["two seeds apart: mean size"] = f"{apart.abs().mean():.2f}"
    if "laplace" in tables:
        rows["Laplace from the posterior"] = str(
            Mean.of(ais.log_likelihood - tables["laplace"].elbo)
        )
    if "bracket" in tables:
        rows["the bracket's width"] = str(Mean.of(tables["bracket"].eval("upper - lower")))
    return rows


def main() -> None:
    parts = ["ais", "is", "seed 1", "laplace", "bracket"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=32, help="documents to score")
    parser.add_argument("--simulated", type=int, default=16, help="documents for the bracket")
    parser.add_argument("--particles", type=int, default=32, help="of importance sampling")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--min-tokens", type=int, default=150)
    parser.add_argument("--max-tokens", type=int, default=300)
    args = parser.parse_args()
    keep_freed_memory()
    warnings.simplefilter("ignore", ppl.LooseWarning)  # the effective sample size is printed
    run, lengths = (
        ppl.load(args.run),
        {"min_tokens": args.min_tokens, "max_tokens": args.max_tokens},
    )
    corpus = run.model.keep(ppl.Corpus.read(args.test), **lengths)[: args.limit]
    saved = json.loads(args.out.read_text(encoding="utf-8")) if args.out.exists() else {}
    run.evaluate(corpus[:1], estimator="is", particles=1, **QUIET)  # the first call is slow
    for at in range(len(corpus)):
        for name, score in measures(run, args.particles).items():
            if name in args.parts and len(saved.setdefault(name, [])) == at:
                began = time.perf_counter()
                (row,) = score(corpus[at : at + 1]).per_document.to_dict("records")
                saved[name].append(row | {"seconds": time.perf_counter() - began})
                args.out.write_text(json.dumps(saved), encoding="utf-8")
    if "bracket" in args.parts and "bracket" not in saved:
        found = ppl.analysis.bracket(run, corpus[: args.simulated], **QUIET)
        saved["bracket"] = found.per_document.to_dict("records")
        args.out.write_text(json.dumps(saved), encoding="utf-8")
    print(markdown(["in nats a document", ""], summary(saved, args.particles).items()), end="")


if __name__ == "__main__":
    main()
