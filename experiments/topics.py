"""A run's topics beside those of other methods, and how well its intervals and outliers hold.

    python experiments/topics.py RUN TEST --by category

Every method is fitted to the test documents alone, for three seeds. Its clusters are compared with
the field `--by`. BERTopic is measured if it is installed.
"""

import argparse
import importlib.util
import itertools
import time

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, LatentDirichletAllocation, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import normalize

import ppl_models as ppl
from ppl_models import analysis
from ppl_models.analysis.contrast import differences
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


def methods(run: ppl.Run, corpus: ppl.Corpus, counts: Counts, k: int) -> dict:
    """Each gives the documents' clusters and each cluster's ten terms, for a seed."""

    def ours(seed):
        found = analysis.topics(run, corpus, k, seed=seed)
        return found.probabilities.argmax(1), found.table.words.tolist()

    def lsa(seed):
        size = min(64, counts.counts.shape[1] - 1)
        vectors = normalize(TruncatedSVD(size, random_state=seed).fit_transform(counts.tf_idf))
        labels = KMeans(k, n_init=10, random_state=seed).fit_predict(vectors)
        return labels, counts.top(np.eye(k)[labels].T @ counts.tf_idf)

    def factored(model, matrix):
        return model.fit_transform(matrix).argmax(1), counts.top(model.components_)

    def lda(seed):
        return factored(LatentDirichletAllocation(k, max_iter=20, random_state=seed), counts.counts)

    def nmf(seed):
        return factored(NMF(k, max_iter=400, random_state=seed), counts.tf_idf)

    found = {"ours": ours, "LSA with k-means": lsa, "LDA": lda, "NMF": nmf}
    return found | (bertopics(counts, k) if importlib.util.find_spec("bertopic") else {})


def bertopics(counts: Counts, k: int) -> dict:
    """With k-means in place of HDBSCAN, it has k topics and leaves no document out."""
    from bertopic import BERTopic
    from sentence_transformers import SentenceTransformer
    from umap import UMAP

    vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(counts.texts)

    def fitted(seed, **options):
        reduced = UMAP(n_components=5, min_dist=0.0, metric="cosine", random_state=seed)
        words = CountVectorizer(stop_words="english")
        model = BERTopic(umap_model=reduced, vectorizer_model=words, **options)
        labels, _ = model.fit_transform(counts.texts, vectors)
        return labels, [[w for w, _ in model.get_topic(at)] for at in sorted({*labels} - {-1})]

    return {
        "BERTopic": lambda seed: fitted(seed, nr_topics=k + 1),
        "BERTopic with k-means": lambda seed: fitted(
            seed, hdbscan_model=KMeans(k, n_init=10, random_state=seed)
        ),
    }


def coverage(probabilities: np.ndarray, labels: np.ndarray, size: int, rounds: int = 200) -> float:
    """Each group is drawn from half of the labels, and its true shares are those of that half."""
    random, held = np.random.default_rng(0), []
    halves = [np.flatnonzero(np.isin(labels, np.unique(labels)[at::2])) for at in range(2)]
    true = probabilities[halves[0]].mean(0) - probabilities[halves[1]].mean(0)
    is_first = np.arange(2 * size) < size
    for _ in range(rounds):
        drawn = np.concatenate([random.choice(each, size) for each in halves])
        table = differences(probabilities[drawn], is_first, ~is_first)
        held.append((table.low <= true) & (true <= table.high))
    return float(np.mean(held))


def odd_documents(run: ppl.Run, corpus: ppl.Corpus) -> dict[str, str]:
    texts, began = [*corpus.texts[:300], *JUNK.values()], time.perf_counter()
    table, rows = analysis.outliers(run, texts).table, {}
    rows["documents a second"] = f"{len(texts) / (time.perf_counter() - began):.0f}"
    coherence = analysis.surprise(run, texts).coherence.groupby(level=0).mean().rank()
    ranks = table.score.rank(ascending=False)
    for at, name in enumerate(JUNK, len(texts) - len(JUNK)):
        rows[name] = (
            f"oddness {ranks[at]:.0f} of {len(texts)}, for its {table.reason[at]}; "
            f"coherence {coherence[at]:.0f} from the lowest"
        )
    return rows


def planted_sentences(run: ppl.Run, corpus: ppl.Corpus) -> dict[str, str]:
    """A sentence of another document replaces any but the first."""
    random, planted, places = np.random.default_rng(0), [], []
    sentences = [each for each in run.model.collate(corpus[:600]).sentences if len(each) > 2]
    half = len(sentences) // 2
    for own, other in zip(sentences[:half], sentences[half:], strict=False):
        places.append(at := random.integers(1, len(own)))
        planted.append([*own[:at], other[random.integers(len(other))], *own[at + 1 :]])
    if len(planted) < 2:
        return {}
    found = analysis.outliers(run, planted).sentences.groupby(level=0).score.agg(np.argmax)
    return {"a planted sentence is found": f"{(found == places).mean():.0%} of {len(places)}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test")
    parser.add_argument("--by", default="category")
    parser.add_argument("-k", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--min-tokens", type=int, default=150)
    parser.add_argument("--max-tokens", type=int, default=300)
    args = parser.parse_args()
    run, lengths = (
        ppl.load(args.run),
        {"min_tokens": args.min_tokens, "max_tokens": args.max_tokens},
    )
    corpus = run.model.keep(ppl.Corpus.read(args.test), **lengths)[:]
    labels, counts = np.array([each.fields[args.by] for each in corpus]), Counts(corpus.texts)
    rows = []
    for name, method in methods(run, corpus, counts, args.k).items():
        figures = [
            (
                normalized_mutual_info_score(labels, clusters),
                counts.npmi(terms),
                len({term for each in terms for term in each}) / sum(map(len, terms)),
            )
            for clusters, terms in map(method, range(args.seeds))
        ]
        spreads = zip(np.mean(figures, 0), np.std(figures, 0), strict=True)
        rows.append([name, *(f"{mean:.3f} ± {spread:.3f}" for mean, spread in spreads)])
    print(markdown(["method", "NMI", "NPMI", "diversity"], rows), flush=True)
    found = analysis.topics(run, corpus, args.k)
    others = {
        f"coverage, groups of {n}": f"{coverage(found.probabilities, labels, n):.1%}"
        for n in (50, 200, 800)
    }
    others |= odd_documents(run, corpus) | planted_sentences(run, corpus)
    print(markdown(["", ""], others.items()), found, sep="\n")


if __name__ == "__main__":
    main()
