"""Our topics beside those of other methods, all from the same documents and with their times.

    python experiments/topics.py DATA --documents 2000 --out topics.json

Each method's clusters are compared with the field `--by`. BERTopic is measured if it is installed.
A time is from the texts to the first seed's topics. Ours is that of the whole command, with its
report. Further seeds reuse our training and BERTopic's embeddings. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, LatentDirichletAllocation, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import normalize

import ppl_models as ppl
from ppl_models.cli.printing import markdown

Method = Callable[[int], tuple[list[int], list[list[str]]]]  # a seed -> clusters, and their terms


class Counts:
    """The words that the peers are given, and in which NPMI is counted."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts
        counter = CountVectorizer(stop_words="english", min_df=min(3, len(texts) // 20 + 1))
        self.counts, self.words = counter.fit_transform(texts), counter.get_feature_names_out()
        self.tf_idf = TfidfTransformer(sublinear_tf=True).fit_transform(self.counts)

    def top(self, weights: np.ndarray) -> list[list[str]]:
        return [self.words[np.argsort(-each)[:10]].tolist() for each in weights]

    def npmi(self, topics: list[list[str]]) -> float:
        """Over the pairs of each topic's terms, by the documents that have them."""
        split = CountVectorizer().build_analyzer()
        terms = sorted({" ".join(split(term)) for each in topics for term in each} - {""})
        counter = CountVectorizer(vocabulary=terms, ngram_range=(1, 5), binary=True)
        has = dict(zip(terms, counter.transform(self.texts).toarray().T, strict=True))
        found = []
        for each in topics:
            columns = [has[key] for term in each if (key := " ".join(split(term)))]
            for one, other in itertools.combinations(columns, 2):
                both = (one * other).mean()
                ratio = np.log(both / one.mean() / other.mean()) if both else 0
                found.append(ratio / -np.log(both) if 0 < both < 1 else -1)
        return float(np.mean(found))


def ours(texts: list[str], k: int, flags: list[str]) -> dict[str, Method]:
    folder = tempfile.TemporaryDirectory()

    def command(seed):
        data, first = Path(folder.name, "texts.jsonl"), Path(folder.name, "0")
        if seed:
            found = ppl.analysis.topics(ppl.load(first / "run"), texts, k, seed=seed)
            return found.labels, found.table.words.tolist()
        data.write_text("\n".join(json.dumps({"text": each}) for each in texts), encoding="utf-8")
        words = ["topics", data, "--topics", k, "--out", first, *flags, "--json"]
        printed = subprocess.check_output([sys.executable, "-m", "ppl_models", *map(str, words)])
        found = json.loads(printed)
        return [e["topic"] for e in found["documents"]], [e["words"] for e in found["topics"]]

    return {"ours": command}


def classical(texts: list[str], k: int) -> dict[str, Method]:
    counts = Counts(texts)

    def lsa(seed):
        size = min(64, counts.counts.shape[1] - 1)
        vectors = normalize(TruncatedSVD(size, random_state=seed).fit_transform(counts.tf_idf))
        labels = KMeans(k, n_init=10, random_state=seed).fit_predict(vectors)
        return labels, counts.top(np.eye(k)[labels].T @ counts.tf_idf)

    def factored(model, matrix):
        return model.fit_transform(matrix).argmax(1), counts.top(model.components_)

    def lda(seed):
        return factored(
            LatentDirichletAllocation(k, max_iter=20, n_jobs=-1, random_state=seed), counts.counts
        )

    def nmf(seed):
        return factored(NMF(k, max_iter=400, random_state=seed), counts.tf_idf)

    return {"LSA with k-means": lsa, "LDA": lda, "NMF": nmf}


def bertopics(texts: list[str], k: int) -> dict[str, Method]:
    """With k-means in place of HDBSCAN, it has k topics and leaves no document out."""
    from bertopic import BERTopic
    from sentence_transformers import SentenceTransformer
    from umap import UMAP

    vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)

    def fitted(**options):
        reduced = UMAP(n_components=5, min_dist=0.0, metric="cosine")  # a seed would slow it
        words = CountVectorizer(stop_words="english")
        model = BERTopic(umap_model=reduced, vectorizer_model=words, **options)
        labels, _ = model.fit_transform(texts, vectors)
        return labels, [[w for w, _ in model.get_topic(at)] for at in sorted({*labels} - {-1})]

    return {
        "BERTopic with k-means": lambda seed: fitted(
            hdbscan_model=KMeans(k, n_init=10, random_state=seed)
        ),
        "BERTopic": lambda _: fitted(nr_topics=k + 1),
    }


def measured(
    prepare: Callable[[], dict[str, Method]], counts: Counts, labels: list[str], seeds: int
) -> Iterator[tuple[str, dict]]:
    began = time.perf_counter()
    methods = prepare()
    shared = time.perf_counter() - began
    for name, method in methods.items():
        began = time.perf_counter()
        fits = [method(0)]
        seconds = shared + time.perf_counter() - began
        fits += map(method, range(1, seeds))
        figures = {
            "NMI": [normalized_mutual_info_score(labels, clusters) for clusters, _ in fits],
            "NPMI": [counts.npmi(terms) for _, terms in fits],
            "diversity": [len({*itertools.chain(*e)}) / sum(map(len, e)) for _, e in fits],
        }
        yield (
            name,
            {key: np.round(each, 4).tolist() for key, each in figures.items()}
            | {"seconds": round(seconds)},
        )


def table(results: dict[str, dict[str, dict]]) -> str:
    """`results` are by the number of documents, and then by the method."""

    def spread(values: list[float]) -> str:
        return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if values[1:] else "")

    names = ["NMI", "NPMI", "diversity"]
    rows = (
        [f"{int(size):,}", method, *(spread(own[name]) for name in names), own["seconds"]]
        for size, methods in results.items()
        for method, own in methods.items()
    )
    return markdown(["documents", "method", *names, "seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--documents", type=int, default=2000, help="the first so many")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--by", default="category")
    parser.add_argument("-k", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    args, flags = parser.parse_known_args()  # any others are for our command
    corpus = ppl.Corpus.read(args.data)[: args.documents]
    texts, labels = corpus.texts, [each.fields[args.by] for each in corpus]
    kinds = {"ours": lambda: ours(texts, args.k, flags), "NMF": lambda: classical(texts, args.k)}
    if importlib.util.find_spec("bertopic"):
        kinds["BERTopic"] = lambda: bertopics(texts, args.k)
    results = json.loads(args.out.read_text(encoding="utf-8")) if args.out.exists() else {}
    own, counts = results.setdefault(str(len(texts)), {}), Counts(texts)
    for prepare in [each for last, each in kinds.items() if last not in own]:
        for name, figures in measured(prepare, counts, labels, args.seeds):
            own[name] = figures
            args.out.write_text(json.dumps(results) + "\n", encoding="utf-8")
    print(table(results))


if __name__ == "__main__":
    main()
