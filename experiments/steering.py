"""How well each run's latents steer its text, and what that costs in perplexity and fluency.

    python experiments/steering.py DATA LM_RUN RUN [RUN ...] --out steering

DATA is held-out text. Each run writes a text from the posterior of each document in a group of 32,
and the 32 are ranked by their likeness to that text. `lm` has no posterior, so it shows chance.
Results are kept in --out by each run's folder name, and one that is there is not measured again.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.feature_extraction.text import TfidfVectorizer
from transformers import AutoModel, AutoTokenizer

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory
from ppl_models.cli.printing import markdown


def source_first(sources: np.ndarray, written: np.ndarray, size: int) -> float:
    """The share of texts that are nearer to their own source than to any other in its group.

    Rows are unit vectors. A tie is a miss.
    """
    hits = []
    for at in range(0, len(sources), size):
        cosines = written[at : at + size] @ sources[at : at + size].T
        hits += list((cosines >= cosines.diagonal()[:, None]).sum(1) == 1)
    return float(np.mean(hits))


def repeated_trigrams(text: str) -> float:
    """The share of a text's word trigrams that have occurred in it before."""
    words = text.lower().split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def tf_idf(background: list[str]) -> Callable[[list[str]], np.ndarray]:
    vectorizer = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit(background)
    return lambda texts: vectorizer.transform(texts).toarray()


def sentence_embeddings(name: str) -> Callable[[list[str]], np.ndarray]:
    tokenizer, network = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    window = min(256, network.config.max_position_embeddings)  # what MiniLM was trained on

    @cache
    @torch.no_grad()
    def embed(text: str) -> np.ndarray:
        tokens = tokenizer(text, truncation=True, max_length=window, return_tensors="pt").input_ids
        mean = network(tokens).last_hidden_state[0].mean(0)
        return (mean / mean.norm()).numpy()

    return lambda texts: np.stack([embed(text) for text in texts])


def kept(path: Path, compute: Callable[[], dict]) -> dict:
    if not path.exists():
        path.write_text(json.dumps(compute(), indent=2), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def scores(args: argparse.Namespace, run: Path) -> dict:
    command = [sys.executable, "-m", "ppl_models", "evaluate", run, args.data, "--against", args.lm]
    for name in ("min_tokens", "max_tokens", "limit", "particles"):
        command += [f"--{name.replace('_', '-')}", str(getattr(args, name))]
    return json.loads(subprocess.check_output([*command, "--estimator", "is", "--json"]))


def write(folder: Path, sources: ppl.Corpus, max_length: int) -> dict[str, list[str]]:
    run, options = ppl.load(folder), {"seed": 0, "top_k": 50, "max_length": max_length}
    if run.guide is None:
        return {"all": run.generate(len(sources), **options)}
    return {keep: run.generate(like=sources, keep=keep, **options) for keep in ("all", "global")}


def measure(args: argparse.Namespace) -> tuple[dict[str, dict], dict]:
    """Each run's figures, and the fluency of the real documents."""
    judge = ppl.Run(ppl.LM(args.judge))
    corpus = judge.model.keep(
        ppl.Corpus.read(args.data), min_tokens=args.min_tokens, max_tokens=args.max_tokens
    )
    if len(corpus) < args.groups * args.group_size:
        sys.exit(f"{args.data} has only {len(corpus)} documents of these lengths.")
    sources = corpus[: args.groups * args.group_size]
    rankers = {"tf-idf": tf_idf(corpus.texts), "embedding": sentence_embeddings(args.embedder)}

    def fluency(texts: list[str]) -> dict:
        return {
            "repeated": fmean(map(repeated_trigrams, texts)),
            "judged": judge.evaluate(texts).perplexity,
        }

    def steering(folder: Path) -> dict:
        path = args.out / f"{folder.name}.texts.json"
        written = kept(path, lambda: write(folder, sources, args.max_length))
        return fluency(written["all"]) | {
            f"{keep} {name}": source_first(embed(sources.texts), embed(texts), args.group_size)
            for keep, texts in written.items()
            for name, embed in rankers.items()
        }

    results = {
        run.name: kept(args.out / f"{run.name}.scores.json", lambda run=run: scores(args, run))
        | kept(args.out / f"{run.name}.steering.json", lambda run=run: steering(run))
        for run in (args.lm, *args.runs)
    }
    return results, kept(args.out / "real text.json", lambda: fluency(sources.texts))


def rate(result: dict) -> float:
    return (result["kl_global"] + result["kl_local"]) / result["documents"]


def table(results: dict[str, dict], real: dict) -> str:
    def shares(result: dict, keep: str) -> str:
        both = [result.get(f"{keep} {ranker}") for ranker in ("tf-idf", "embedding")]
        return "" if None in both else "{:.0%} / {:.0%}".format(*both)

    header = ["run", "KL, global + local", "perplexity", "times lm's", "source first"]
    header += ["from z_t alone", "repeated trigrams", "judge's perplexity"]
    rows = [
        [
            name,
            f"{r['kl_global'] / r['documents']:.1f} + {r['kl_local'] / r['documents']:.1f}",
            f"{r['perplexity']:.2f}",
            "{:.3f} ({:.3f} to {:.3f})".format(r["against"]["ratio"], *r["against"]["interval"]),
            *(shares(r, keep) for keep in ("all", "global")),
            *(f"{r['repeated']:.1%}", f"{r['judged']:.1f}"),
        ]
        for name, r in results.items()
    ]
    rows.append(["real text", *[""] * 5, f"{real['repeated']:.1%}", f"{real['judged']:.1f}"])
    return markdown(header, rows)


def plot(results: dict[str, dict], texts: int, chance: float) -> Figure:
    """Runs whose KL is under a nat stand apart, as points at the left."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    steering, cost = figure.subplots(1, 2, sharex=True)
    curve = sorted((r for r in results.values() if rate(r) >= 1), key=rate)
    rates = [rate(r) for r in curve]
    for keep, label, style in [
        ("all", "whole posterior", {"color": "#0072B2", "marker": "o"}),
        ("global", "z_t alone", {"color": "#E69F00", "marker": "s", "linestyle": "--"}),
    ]:
        shares = np.array([r[f"{keep} tf-idf"] for r in curve])
        errors = 100 * np.sqrt(shares * (1 - shares) / texts)
        steering.errorbar(rates, 100 * shares, errors, label=label, capsize=3, **style)
    ratios = np.array([[r["against"]["ratio"], *r["against"]["interval"]] for r in curve])
    ratios = ratios.reshape(-1, 3).T
    cost.errorbar(rates, ratios[0], abs(ratios[1:] - ratios[0]), color="#0072B2", marker="o")
    points = ((name, r) for name, r in results.items() if rate(r) < 1)
    for (name, r), marker in zip(points, "x+1234", strict=False):
        style = {"color": "black", "marker": marker, "linestyle": "", "markersize": 9}
        steering.plot(rate(r), 100 * r["all tf-idf"], label=name.replace("$", r"\$"), **style)
        cost.plot(rate(r), r["against"]["ratio"], **style)
    steering.axhline(100 * chance, color="grey", linewidth=0.8, linestyle=":", label="chance")
    cost.axhline(1, color="grey", linewidth=0.8, linestyle=":")
    steering.set(ylabel="source ranked first by TF-IDF, %", ylim=(-3, 100))
    cost.set(ylabel="perplexity, times lm's")
    steering.legend(loc="lower right", bbox_to_anchor=(1, 0.08))
    figure.supxlabel("KL on held-out documents, nats a document", fontsize="medium")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("lm", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--min-tokens", type=int, default=150)
    parser.add_argument("--max-tokens", type=int, default=300)
    parser.add_argument("--limit", type=int, default=100, help="documents for the perplexity")
    parser.add_argument("--particles", type=int, default=8)
    parser.add_argument("--groups", type=int, default=3)
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--max-length", type=int, default=512, help="of a written text")
    parser.add_argument("--judge", default="openai-community/gpt2")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    if len({run.name for run in (args.lm, *args.runs)}) <= len(args.runs):
        parser.error("the runs' folders need different names")
    args.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    results, real = measure(args)
    print(table(results, real))
    figure = plot(results, args.groups * args.group_size, 1 / args.group_size)
    figure.savefig(args.out / "steering.png", dpi=120)


if __name__ == "__main__":
    main()
