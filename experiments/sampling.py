"""Do generated texts loop, and do they follow their source or their category?

    python experiments/sampling.py RUN TEST [--covariate-run RUN --train TRAIN]

It generates a text from the posterior of each of 96 documents, with the guards and without. A run
with the covariate `--by` also generates for each of the ten commonest values, and a logistic
regression on the TF-IDF of TRAIN classifies those texts among the ten.
"""

import argparse
import runpy
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory
from ppl_models.cli.printing import markdown

STEERING = runpy.run_path(str(Path(__file__).with_name("steering.py")))


def loops(texts: list[str]) -> list[str]:
    repeated = np.array([*map(STEERING["repeated_trigrams"], texts)])
    doubled = [one == other for text in texts for one, other in pairwise(text.lower().split())]
    return [
        f"{repeated.mean():.1%}",
        f"{repeated.max():.0%}",
        f"{1000 * np.mean(doubled or [0]):.1f}",
    ]


def guards(run: ppl.Run, corpus: ppl.Corpus, args: argparse.Namespace) -> str:
    sources, embed = corpus[: args.limit], STEERING["tf_idf"](corpus.texts)
    rows = [["real text", *loops(sources.texts), ""]]
    for name, options in {"the default": {}, "top-k 50 with no guards": {"top_k": 50}}.items():
        texts = run.generate(like=sources, seed=0, max_length=args.max_length, **options)
        first = STEERING["source_first"](embed(sources.texts), embed(texts), 32)
        rows.append([name, *loops(texts), f"{first:.0%}"])
    header = [
        "",
        "repeated trigrams",
        "in the worst text",
        "doubled words in 1,000",
        "source first",
    ]
    return markdown(header, rows)


def categories(run: ppl.Run, test: ppl.Corpus, args: argparse.Namespace) -> str:
    train = ppl.Corpus.read(args.train)[: args.classified_from]
    common = [name for name, _ in Counter(d.fields[args.by] for d in train).most_common(10)]

    def labelled(corpus: ppl.Corpus) -> tuple[list[str], list[str]]:
        own = [each for each in corpus if each.fields[args.by] in common]
        return [each.text for each in own], [each.fields[args.by] for each in own]

    words = TfidfVectorizer(sublinear_tf=True, stop_words="english", max_features=20_000)
    judge = make_pipeline(words, LogisticRegression(C=10, class_weight="balanced", max_iter=300))
    judge.fit(*labelled(train))
    wanted = [name for name in common for _ in range(args.each)]
    fields = [{args.by: name} for name in wanted]
    texts = run.generate(len(wanted), fields=fields, seed=0, max_length=args.max_length)
    rows = {"generated": judge.score(texts, wanted), "real": judge.score(*labelled(test))}
    return markdown(
        ["texts", "classified as their own"], [[k, f"{v:.0%}"] for k, v in rows.items()]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help='or "none"')
    parser.add_argument("test")
    parser.add_argument("--covariate-run")
    parser.add_argument("--train")
    parser.add_argument("--by", default="category")
    parser.add_argument("--limit", type=int, default=96, help="sources")
    parser.add_argument("--each", type=int, default=10, help="texts for each value")
    parser.add_argument("--classified-from", type=int, default=15_000, help="training documents")
    parser.add_argument("--max-length", type=int, default=300)
    parser.add_argument("--min-tokens", type=int, default=150)
    parser.add_argument("--max-tokens", type=int, default=300)
    args = parser.parse_args()
    keep_freed_memory()
    warnings.filterwarnings("ignore", ".*had not ended")
    test = ppl.Corpus.read(args.test)
    if args.run != "none":
        run = ppl.load(args.run)
        corpus = run.model.keep(test, min_tokens=args.min_tokens, max_tokens=args.max_tokens)[:]
        print(guards(run, corpus, args), flush=True)
    if args.covariate_run:
        print(categories(ppl.load(args.covariate_run), test, args))


if __name__ == "__main__":
    main()
