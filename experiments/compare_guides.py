"""Every guide on one frozen model, and both estimators against the decoder's work.

    python experiments/compare_guides.py fit RUN TRAIN VALID --out results
    python experiments/compare_guides.py table RUN TEST --out results
    python experiments/compare_guides.py curve RUN TEST --out results

`fit` gives each guide the same start, data and steps; flags that it does not know go to `train`.
`table` compares those guides with the run's own, and `curve` plots the run's own guide's bound.
Each result is saved when it is known, and is not computed again. Run nothing else beside `table`,
which is timed.
"""

import argparse
import json
import runpy
import time
import warnings
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory
from ppl_models.cli.main import main as command
from ppl_models.cli.printing import markdown
from ppl_models.run.compare import Row, comparison

EXAMPLE = Path(__file__).parents[1] / "examples" / "backward.py"
GUIDES = {name: name for name in ("mean-field", "structured", "low-rank", "flow")}
GUIDES["backward"] = f"{EXAMPLE}:Backward"
ESTIMATORS = {
    "is": {"label": "importance sampling", "color": "#E69F00", "marker": "s", "linestyle": "--"},
    "smc": {"label": "SMC", "color": "#0072B2", "marker": "o"},
}
Scored = tuple[pd.DataFrame, float]  # a row for each document, and the seconds for all


def fit(args: argparse.Namespace, flags: list[str]) -> None:
    for name in args.guides:
        words = ["train", "ht-hvae", args.train, "--valid", args.valid, "--from", args.run]
        words += ["--freeze-model", "--guide", GUIDES[name], "--out", str(args.out / name)]
        if failure := command([*words, "--resume", *flags]):
            raise SystemExit(failure)


def score(args: argparse.Namespace, name: str, run: ppl.Run, **options: object) -> Scored:
    settings = {"run": args.run, "data": args.test, "limit": args.limit, **options}
    file = args.out / "scores.jsonl"
    file.touch()
    for saved in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
        if (saved["name"], saved["settings"]) == (name, settings):
            return pd.DataFrame(saved["documents"]), saved["seconds"]
    lengths = {"min_tokens": args.min_tokens, "max_tokens": args.max_tokens}
    corpus = run.model.keep(ppl.Corpus.read(args.test), **lengths)[: args.limit]
    run.evaluate(corpus[:1], estimator="is", particles=2, progress=False)  # the first call is slow
    began = time.perf_counter()
    documents = run.evaluate(corpus, progress=False, **{"estimator": "is"} | options).per_document
    seconds = time.perf_counter() - began
    saved = {"name": name, "settings": settings, "seconds": seconds}
    with file.open("a", encoding="utf-8") as lines:
        print(json.dumps(saved | {"documents": documents.to_dict("list")}), file=lines)
    return documents, seconds


def table(args: argparse.Namespace) -> None:
    rows = {}
    for name in ("as trained", *args.guides):
        own = runpy.run_path(str(EXAMPLE))["Backward"] if name == "backward" else None
        run = ppl.load(args.run if name == "as trained" else args.out / name, guide=own)
        rows[name] = score(args, name, run, particles=args.particles)
        if name in args.refined:
            rows[f"{name}, refined"] = score(
                args, name, run, particles=args.particles, refine=args.refine
            )
    compared, cells = comparison({name: Row(*each) for name, each in rows.items()}), []
    for name, row in compared.iterrows():
        gain = row.log_likelihood - compared.log_likelihood.iloc[0]
        bounds = (f"{row.elbo:.1f}", f"{row.log_likelihood:.1f}", f"{gain:.1f} ± {row.se:.1f}")
        seconds = row.seconds / len(rows[name][0])
        cells.append([name, *bounds, f"{row.gap:.1f}", f"{row.ess:.1f}", f"{seconds:.2f}"])
    header = ["guide", "ELBO", "log p(x)", "gain", "gap", "ESS", "seconds a document"]
    print(markdown(header, cells), end="")


def curve(args: argparse.Namespace) -> None:
    run = ppl.load(args.run)
    scored = {
        (estimator, k): score(args, "as trained", run, estimator=estimator, particles=k)
        for k in args.particles
        for estimator in ESTIMATORS
        if estimator == "is" or k <= args.most_smc
    }
    most = max(args.particles)
    reference = scored["is", most][0].log_likelihood
    points = pd.DataFrame(
        {
            "estimator": estimator,
            "passes": k,
            "bound": each.log_likelihood.mean(),
            "gain": (each.log_likelihood - reference).mean(),
            "se": (each.log_likelihood - reference).sem(),
            "ess": each.ess.median(),
        }
        for (estimator, k), (each, _) in scored.items()
    )
    print(points.sort_values("estimator", kind="stable").round(2).to_string(index=False))
    plot(points, most).savefig(args.out / "estimators.png", dpi=120)


def plot(points: pd.DataFrame, most: int) -> Figure:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    work = figure.subplots()
    for estimator, style in ESTIMATORS.items():
        own = points[points.estimator == estimator]
        work.errorbar(own.passes, own.gain, own.se, capsize=3, **style)
    work.axhline(0, color="grey", linewidth=0.8, linestyle=":")
    passes = sorted(set(points.passes))
    work.set(xscale="log", xlabel="the decoder's passes over each text (particles)")
    work.set_xticks(passes, map(str, passes))
    work.minorticks_off()
    work.set_ylabel(f"bound on log p(x), nats a document\nabove importance sampling with {most}")
    work.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    fits, tables, curves = (
        actions.add_parser(name, allow_abbrev=False) for name in ("fit", "table", "curve")
    )
    for each in (fits, tables, curves):
        each.add_argument("run")
        each.add_argument("--out", type=Path, required=True)
    for each in (fits, tables):
        each.add_argument("--guides", nargs="*", choices=GUIDES, default=list(GUIDES))
    for each in (tables, curves):
        each.add_argument("test")
        each.add_argument("--limit", type=int, default=100, help="documents to score")
        each.add_argument("--min-tokens", type=int, default=150)
        each.add_argument("--max-tokens", type=int, default=300)
    fits.add_argument("train")
    fits.add_argument("valid")
    tables.add_argument("--particles", type=int, default=32)
    tables.add_argument("--refine", type=int, default=30, help="steps")
    tables.add_argument("--refined", nargs="*", default=["as trained", "structured"])
    curves.add_argument("--particles", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    curves.add_argument("--most-smc", type=int, default=64, help="particles")
    args, flags = parser.parse_known_args()
    if flags and args.action != "fit":
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    args.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    warnings.simplefilter("ignore", ppl.LooseWarning)  # the effective sample size is printed
    if args.action == "fit":
        fit(args, flags)
    else:
        {"table": table, "curve": curve}[args.action](args)


if __name__ == "__main__":
    main()
