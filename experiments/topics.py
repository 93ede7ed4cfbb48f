"""Our topics beside other methods', and checks of passages, intervals and outliers."""

import time
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors

import ppl_models as ppl
from experiments import topic_methods
from experiments.corpora import abstracts
from experiments.study import Rows, Study, kept
from experiments.topic_methods import CLASSICAL, Found
from ppl_models import analysis

BERTOPICS = {"BERTopic": False, "BERTopic with k-means": True}
HELD_OUT = ["cs.CL", "math.AP", "quant-ph", "cond-mat.mtrl-sci", "astro-ph.GA"]


def peers(study: Study) -> Rows:
    return _compared(study, study.sized(2000, trial=40), seeds=2)


def peers_on_more(study: Study) -> Rows:
    return _compared(study, study.sized(20_000, trial=40), seeds=1)


def passages(study: Study) -> Rows:
    """A passage's label is that of the section which has most of its characters."""
    corpus, seeds = ppl.Corpus.read(study.data / "cities/articles.jsonl.gz"), range(2)
    run = _first_stage(study, "cities", corpus.texts)
    fits = [analysis.topics(run, corpus, _k(study), seed=seed) for seed in seeds]
    by_row, texts, labels = {each.row: each for each in corpus}, [], []
    for row, start, end in fits[0].passages[["row", "start", "end"]].to_numpy():
        sections = [*by_row[row].fields["sections"], [np.inf, None]]
        overlaps = ((min(b[0], end) - max(a[0], start), a[1]) for a, b in pairwise(sections))
        texts.append(by_row[row].text[start:end])
        labels.append(max(overlaps)[1])
    found = {"ours": [each.passages.topic for each in fits]}
    for name, method in CLASSICAL.items():
        found[name] = [method(texts, _k(study), seed)[0] for seed in seeds]
    return [
        {"method": name, "NMI": _by_seed([normalized_mutual_info_score(labels, e) for e in own])}
        for name, own in found.items()
    ]


def intervals(study: Study) -> Rows:
    """The party is shuffled among the presidents, so no difference is real."""
    speeches = pd.read_json(study.data / "sotu/speeches.jsonl.gz", lines=True)
    parties, random = speeches.groupby("president").party.first(), np.random.default_rng(0)
    a, b = parties.value_counts().index[:2]
    parties = parties.where(parties.isin([a, b]), "other")
    fields = [f"shuffled_{at}" for at in range(study.sized(50, trial=2))]
    for field in fields:
        shuffled = pd.Series(random.permutation(parties), parties.index)
        speeches[field] = speeches.president.map(shuffled)
    # The intervals do not need the best topics, so the training is short.
    run = _first_stage(study, "speeches", speeches.text.tolist(), steps=400)
    topics, rows = analysis.topics(run, ppl.Corpus.from_pandas(speeches), _k(study)), []
    for unit, cluster in {"a speech": None, "a president": "president"}.items():
        formulas = (f"C({field}, Treatment({b!r})) + bs(year, df=5)" for field in fields)
        table = pd.concat(analysis.effects(topics, e, cluster=cluster).table for e in formulas)
        table = table[table.term.str.endswith(f"[T.{a}]")]
        excluded = ((table.low > 0) | (table.high < 0)).mean()
        rows.append(
            {"the independent unit": unit, "intervals that exclude zero": f"{excluded:.1%}"}
        )
    return rows


def outliers(study: Study) -> Rows:
    """The AUROC of each category that the training data lacks, against those that it has."""
    train = [e for e in abstracts(study, "train") if e.fields["category"] not in HELD_OUT]
    train, test = ppl.Corpus(train[:1500]), abstracts(study, "test")
    run = _first_stage(study, "fewer", train.texts)
    words = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit(train.texts)
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(words.transform(train.texts))
    scores = {
        "ours": analysis.outliers(run, test, reference=train).table.score.to_numpy(),
        "TF-IDF": search.kneighbors(words.transform(test.texts))[0].mean(1),
    }
    labels, rows = pd.Series(each.fields["category"] for each in test), []
    is_known = labels.isin({each.fields["category"] for each in train})
    for name, own in scores.items():
        compared = {label: is_known | (labels == label) for label in HELD_OUT}
        found = {label: roc_auc_score(~is_known[at], own[at]) for label, at in compared.items()}
        found["mean"] = np.mean([*found.values()])
        rows.append({"AUROC": name} | {label: f"{each:.2f}" for label, each in found.items()})
    return rows


@kept
def fitted(study: Study, method: str, count: int, seed: int) -> tuple[Found, float]:
    """With the seconds from the texts to the topics. Later seeds reuse our run, and embeddings."""
    texts, k, out = abstracts(study, "train").texts[:count], _k(study), study.work / f"{count}"
    vectors, seconds = embedded(study, count) if method in BERTOPICS else (None, 0.0)
    began = time.perf_counter()
    if method in BERTOPICS:
        found = topic_methods.bertopic(texts, k, seed, vectors, k_means=BERTOPICS[method])
    elif method in CLASSICAL:
        found = CLASSICAL[method](texts, k, seed)
    elif seed == 0:
        found = _by_command(study, texts, out)
    else:
        topics = analysis.topics(ppl.load(out / "run"), texts, k, seed=seed)
        found = topics.labels, topics.table.words.tolist()
    return found, seconds + time.perf_counter() - began


@kept
def embedded(study: Study, count: int) -> tuple[np.ndarray, float]:
    texts, began = abstracts(study, "train").texts[:count], time.perf_counter()
    return topic_methods.sentence_embeddings(texts), time.perf_counter() - began


def _compared(study: Study, count: int, seeds: int) -> Rows:
    corpus, rows = abstracts(study, "train")[:count], []
    categories = [each.fields["category"] for each in corpus]
    for method in ["ours", *CLASSICAL, *study.sized(BERTOPICS, trial={})]:
        fits = [fitted(study, method, count, seed) for seed in range(seeds)]
        nmi = [normalized_mutual_info_score(categories, labels) for (labels, _), _ in fits]
        terms = [own for (_, own), _ in fits]
        rows.append(
            {
                "method": method,
                "NMI": _by_seed(nmi),
                "NPMI": _by_seed([topic_methods.npmi(corpus.texts, own) for own in terms]),
                "diversity": _by_seed([len({*chain(*e)}) / sum(map(len, e)) for e in terms]),
                "seconds": f"{fits[0][1]:.0f}",
            }
        )
    return rows


def _first_stage(study: Study, name: str, texts: list[str], steps: int | None = None) -> ppl.Run:
    _by_command(study, texts, study.work / name, steps)
    return ppl.load(study.work / name / "run")


def _by_command(study: Study, texts: list[str], out: Path, steps: int | None = None) -> Found:
    steps = study.sized(steps, trial=2)
    flags = [] if steps is None else ["--topic-steps", str(steps)]
    return topic_methods.by_command(texts, _k(study), out, *flags)


def _k(study: Study) -> int:
    return study.sized(20, trial=2)


def _by_seed(values: list[float]) -> str:
    return ", ".join(f"{each:.3f}" for each in values)
