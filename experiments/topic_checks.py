"""Whether passages, intervals and outliers do what they promise. Each check prints a table.

    python experiments/topic_checks.py sections RUN cities.jsonl
    python experiments/topic_checks.py intervals RUN speeches.jsonl
    python experiments/topic_checks.py novelty RUN test.jsonl --train train.jsonl
    python experiments/topic_checks.py junk RUN test.jsonl

RUN has trained on the data, as by `ppl-models topics`. For `novelty` it has trained on --train,
which lacks some of the categories.
"""

import argparse
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from topics import classical

import ppl_models as ppl
from ppl_models import analysis
from ppl_models.cli.printing import markdown

JUNK = {
    "gibberish": "Hjkl qwer uiop zxcv. Mnbv poiu lkjh asdf gtre. Wsxc edcv rfvb. Yhnm ujik olpz.",
    "spam": "Dear friend, you have been chosen! Order today and get two bottles free. Our pills "
    "are the cheapest online, with fast delivery to your door. Reply now, this offer ends tonight!",
    "another language": "Nous étudions le comportement de ces systèmes lorsque la température "
    "baisse. Les résultats montrent un changement net. Nous en discutons les conséquences.",
    "another genre": "Peel the apples and cut them into thin slices. Mix the flour with cold "
    "butter and a spoon of sugar. Roll out the dough, lay the fruit on top, and bake until "
    "golden. Serve the tart warm, with cream.",
    "one sentence repeated": " ".join(["Our results show that the model is accurate."] * 10),
}


def sections(run: ppl.Run, corpus: ppl.Corpus, args: argparse.Namespace) -> Iterator[list]:
    """A passage's label is that of the section which has most of its characters."""
    fits = [analysis.topics(run, corpus, args.k, seed=seed) for seed in range(args.seeds)]
    by_row, texts, labels = {each.row: each for each in corpus}, [], []
    for row, start, end in fits[0].passages[["row", "start", "end"]].to_numpy():
        own = [*by_row[row].fields["sections"], [np.inf, None]]
        overlaps = ((min(b[0], end) - max(a[0], start), a[1]) for a, b in pairwise(own))
        texts.append(by_row[row].text[start:end])
        labels.append(max(overlaps)[1])
    found = {"ours": [each.passages.topic for each in fits]}
    for name, method in classical(texts, args.k).items():
        found[name] = [method(seed)[0] for seed in range(args.seeds)]
    yield ["method", f"NMI over {len(texts):,} passages"]
    for name, clusters in found.items():
        each = [normalized_mutual_info_score(labels, own) for own in clusters]
        yield [name, f"{np.mean(each):.3f} ± {np.std(each, ddof=1):.3f}"]


def intervals(run: ppl.Run, corpus: ppl.Corpus, args: argparse.Namespace) -> Iterator[list]:
    """The party is shuffled among the presidents, so no difference is real."""
    from ppl_models.analysis.contrast import contrast_of, groups_of  # which read no text again

    topics, random = analysis.topics(run, corpus, args.k), np.random.default_rng(0)
    documents = topics.texts.documents
    fields = pd.DataFrame(each.fields for each in documents)
    parties = fields.groupby("president").party.first()
    a, b = parties.value_counts().index[:2]
    excluded: dict[tuple[str, str | None], list[bool]] = {}
    for _ in range(args.rounds):
        shuffled = dict(zip(parties.index, random.permutation(parties), strict=True))
        for each in documents:
            party = shuffled[each.fields["president"]]
            each.fields["shuffled"] = party if party in (a, b) else "other"
        for cluster in (None, "president"):
            groups = groups_of(topics.texts, "shuffled", a, b)
            formula = f"C(shuffled, Treatment({b!r})) + bs(year, df=5)"
            effects = analysis.effects(topics, formula, cluster=cluster).table
            tables = {
                "`contrast`": contrast_of(topics, groups, cluster).table,
                "`effects`": effects[effects.term.str.endswith(f"[T.{a}]")],
            }
            for name, table in tables.items():
                excluded.setdefault((name, cluster), []).extend((table.low > 0) | (table.high < 0))
    yield ["intervals that exclude zero", "by speech", "by president"]
    for name in tables:
        yield [name, *(f"{np.mean(excluded[name, each]):.1%}" for each in (None, "president"))]


def novelty(run: ppl.Run, corpus: ppl.Corpus, args: argparse.Namespace) -> Iterator[list]:
    """The AUROC of each large category that the training data lacks, against those that it has."""
    train = ppl.Corpus.read(args.train)
    labels = pd.Series(each.fields["category"] for each in corpus)
    is_known = labels.isin({each.fields["category"] for each in train})
    words = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit(train.texts)
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(words.transform(train.texts))
    scores = {
        "ours": analysis.outliers(run, corpus, reference=train).table.score.to_numpy(),
        "TF-IDF": search.kneighbors(words.transform(corpus.texts))[0].mean(1),
    }
    new = labels[~is_known].value_counts().index[:5]
    yield ["AUROC", *new, "mean"]
    for name, own in scores.items():
        compared = [is_known | (labels == label) for label in new]
        found = [roc_auc_score(~is_known[each], own[each]) for each in compared]
        yield [name, *(f"{each:.2f}" for each in [*found, np.mean(found)])]


def junk(run: ppl.Run, corpus: ppl.Corpus, _: argparse.Namespace) -> Iterator[list]:
    """Texts of other kinds among 300 documents, and a sentence of one document in another."""
    texts = [*corpus.texts[:300], *JUNK.values()]
    table = analysis.outliers(run, texts).table
    ranks = table.score.rank(ascending=False)
    yield ["what was added", "what `outliers` finds"]
    for at, name in enumerate(JUNK, len(texts) - len(JUNK)):
        yield [name, f"rank {ranks[at]:.0f} of {len(texts)}, for its {table.reason[at]}"]
    random, planted, places = np.random.default_rng(0), [], []
    sentences = [each for each in run.model.collate(corpus[:600]).sentences if len(each) > 2]
    half = len(sentences) // 2
    for own, other in zip(sentences[:half], sentences[half:], strict=False):
        places.append(at := random.integers(1, len(own)))
        planted.append([*own[:at], other[random.integers(len(other))], *own[at + 1 :]])
    if len(planted) > 1:
        found = analysis.outliers(run, planted).sentences.groupby(level=0).score.agg(np.argmax)
        right = f"{(found == places).mean():.0%} of {len(places)}"
        yield ["another document's sentence", f"the highest score of its document in {right}"]


def main() -> None:
    checks = {each.__name__: each for each in (sections, intervals, novelty, junk)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--train")
    parser.add_argument("-k", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    header, *rows = checks[args.check](ppl.load(args.run), ppl.Corpus.read(args.data), args)
    print(markdown(header, rows), end="")


if __name__ == "__main__":
    main()
