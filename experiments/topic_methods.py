"""Our way to find topics, and its peers. Each gives the texts' topics and the topics' terms."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF, LatentDirichletAllocation, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize

Found = tuple[list[int], list[list[str]]]


def by_command(texts: list[str], k: int, out: Path, *flags: str) -> Found:
    """`ppl-models topics`, which leaves its run in `out`."""
    data = out.with_suffix(".jsonl")
    data.write_text("\n".join(json.dumps({"text": each}) for each in texts), encoding="utf-8")
    words = ["topics", data, "--topics", k, "--out", out, "--overwrite", "--json", *flags]
    printed = subprocess.check_output([sys.executable, "-m", "ppl_models", *map(str, words)])
    found = json.loads(printed)
    return [e["topic"] for e in found["documents"]], [e["words"] for e in found["topics"]]


def lsa(texts: list[str], k: int, seed: int) -> Found:
    _, tf_idf, words = _counted(texts)
    reduced = TruncatedSVD(min(64, len(words) - 1), random_state=seed).fit_transform(tf_idf)
    labels = KMeans(k, n_init=10, random_state=seed).fit_predict(normalize(reduced))
    return labels, _top(words, np.eye(k)[labels].T @ tf_idf)


def lda(texts: list[str], k: int, seed: int) -> Found:
    counts, _, words = _counted(texts)
    model = LatentDirichletAllocation(k, max_iter=20, n_jobs=-1, random_state=seed)
    return model.fit_transform(counts).argmax(1), _top(words, model.components_)


def nmf(texts: list[str], k: int, seed: int) -> Found:
    _, tf_idf, words = _counted(texts)
    model = NMF(k, max_iter=400, random_state=seed)
    return model.fit_transform(tf_idf).argmax(1), _top(words, model.components_)


def sentence_embeddings(texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)


def bertopic(texts: list[str], k: int, seed: int, vectors: np.ndarray, k_means: bool) -> Found:
    """With k-means in place of HDBSCAN, it has k topics and leaves no document out."""
    from bertopic import BERTopic
    from umap import UMAP

    clusters = {"hdbscan_model": KMeans(k, n_init=10, random_state=seed)}
    model = BERTopic(
        umap_model=UMAP(n_components=5, min_dist=0.0, metric="cosine"),  # a seed would slow it
        vectorizer_model=CountVectorizer(stop_words="english"),
        **(clusters if k_means else {"nr_topics": k + 1}),
    )
    labels, _ = model.fit_transform(texts, vectors)
    return labels, [[word for word, _ in model.get_topic(at)] for at in sorted({*labels} - {-1})]


def npmi(texts: list[str], topics: list[list[str]]) -> float:
    """The mean over the pairs of each topic's terms, by the texts that have them."""
    split = CountVectorizer().build_analyzer()
    topics = [[key for term in each if (key := " ".join(split(term)))] for each in topics]
    terms = sorted({*itertools.chain(*topics)})
    counter = CountVectorizer(vocabulary=terms, ngram_range=(1, 5), binary=True)
    has, found = dict(zip(terms, counter.transform(texts).toarray().T, strict=True)), []
    for each in topics:
        for one, other in itertools.combinations(map(has.get, each), 2):
            both = (one * other).mean()
            ratio = np.log(both / one.mean() / other.mean()) if both else 0
            found.append(ratio / -np.log(both) if 0 < both < 1 else -1)
    return float(np.mean(found))


def _counted(texts: list[str]) -> tuple:
    counter = CountVectorizer(stop_words="english", min_df=3)
    counts = counter.fit_transform(texts)
    tf_idf = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
    return counts, tf_idf, counter.get_feature_names_out()


def _top(words: np.ndarray, weights: np.ndarray) -> list[list[str]]:
    return [words[np.argsort(-each)[:10]].tolist() for each in weights]


CLASSICAL = {"LSA with k-means": lsa, "LDA": lda, "NMF": nmf}
