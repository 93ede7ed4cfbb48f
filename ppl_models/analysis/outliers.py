"""Which documents do not belong, and why? Four signs, each measured against the others."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from ppl_models.analysis.reading import Texts, copy_numbers, excerpt, read_texts
from ppl_models.analysis.vocabulary import occurrences, presence
from ppl_models.analysis.words import content_words, words_of
from ppl_models.data.config import DEFAULT_SPLITTER
from ppl_models.data.corpus import Corpus, listed
from ppl_models.data.document import Document
from ppl_models.errors import counted
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.seeding import sample_places
from ppl_models.text.lexicon import WordTable
from ppl_models.text.model import TextModel, word_table_of

ODD = 4.0  # the score from which a document is called odd
_SHOWN, _WORDS = 10, 6
_BY_WORDS, _BY_LATENTS = 15, 5  # nearest neighbours
_COMPARED = 10_000  # documents
_LEAST_SENTENCES = 3  # of two, neither is the odd one
_SHARED_WORDS = 3.0  # how much a sentence's very words count, beside their vectors


@dataclass(frozen=True, repr=False)
class Outliers(Shown):
    """A score counts deviations from the median of the reference, or else of the corpus itself.

    Attributes:
        table: A row for each document that was given: its `row`, its `score`, the `reason`, the
            words or the sentence responsible as `evidence`, and its `text`.
        scores: The same rows, with the score for each reason. `score` is the highest of them if
            that is 4 or more, and else two thirds of `subject` plus a third of `wording`.
        sentences: Each sentence's `row`, `position`, `text` and `score`, which is high if it has
            little in common with the rest of its document. The index is the document's place.
    """

    table: pd.DataFrame
    scores: pd.DataFrame
    sentences: pd.DataFrame

    title = "What does not belong?"

    @property
    def verdict(self) -> str:
        reasons = self.table.reason[self.table.score >= ODD].value_counts()
        among = f"Among the {counted(len(self.table), 'document')} that we searched"
        if reasons.empty:
            return f"{among}, none stands out."
        each = ", ".join(f"{count:,} for {_FOR[reason]}" for reason, count in reasons.items())
        verb = "stands" if reasons.sum() == 1 else "stand"
        return f"{among}, {reasons.sum():,} {verb} out: {each}."

    def tables(self) -> dict[str, pd.DataFrame]:
        oddest = self.table.nlargest(_SHOWN, "score")
        short = {name: oddest[name].map(excerpt) for name in ("evidence", "text")}
        return {"The oddest documents": oddest.assign(**short)}

    def __repr__(self) -> str:
        rows = self.table.nlargest(_SHOWN, "score").itertuples()
        lines = (
            f"row {e.row:<6} {e.score:5.1f}  {e.reason}: {excerpt(e.evidence, 66)}" for e in rows
        )
        return "\n".join([self.title, self.verdict, *lines])


_FOR = {
    "subject": "the subject",
    "wording": "the wording",
    "repetition": "repetition",
    "sentence": "a sentence that does not belong",
}


class _Sign(NamedTuple):
    scores: np.ndarray
    evidence: list[str]


def outliers(run: Run, corpus: Any, *, reference: Any = None, seed: int = 0) -> Outliers:
    """Score each document by how little it is like the others. No decoder runs.

    The reason is "subject" if it has no near neighbours by its words or its z_t, "wording" if the
    others do not use its words, "repetition" if it repeats itself, and "sentence" if one of its
    sentences has little in common with the rest.

    Args:
        run: Of any model of text with a latent for each document.
        corpus: A corpus or strings. Without a `reference`, most of them must be ordinary.
        reference: The ordinary documents to measure against, such as the training set. A random
            10,000 of them are read. A score then does not depend on the rest of `corpus`.
        seed: Of every random draw.

    Returns:
        A `table` with a row for each document, in their order. A higher `score` is odder.

    Examples:
        >>> table = ppl.analysis.outliers(run, ["Qwfp zxcv arst neio."], reference=corpus).table
        >>> table.reason[0], table.evidence[0]
        ('wording', 'qwfp, zxcv, arst, neio')
    """
    texts, usual = read_texts(run, corpus, seed), None
    if isinstance(corpus, Corpus):  # its empty rows are no documents
        texts = texts.take(np.flatnonzero([*map(bool, texts.texts)]))
    if reference is not None:
        usual = read_texts(run, _sampled(reference, seed), seed)
        usual = usual.take(np.flatnonzero(usual.is_read))
    return outliers_of(texts, usual, seed)


def _sampled(reference: Any, seed: int) -> Any:
    if isinstance(reference, Corpus):
        return reference.sample(_COMPARED, seed)
    texts = listed(reference, "reference texts")
    return [texts[at] for at in sample_places(len(texts), _COMPARED, seed)]


class _Pool:
    """The documents to score, and after them those of any reference."""

    def __init__(self, texts: Texts, reference: Texts | None) -> None:
        (reference or texts).require_documents(2)
        texts.require_documents(1)
        self.parts, self.model = [texts, *filter(None, [reference])], texts.run.model
        self.texts = [text for part in self.parts for text in part.texts]
        self.is_read = np.concatenate([part.is_read for part in self.parts])
        self.means = np.concatenate([part.weights @ part.mean for part in self.parts])
        first = 0 if reference is None else len(texts.texts)
        self.is_usual = self.is_read & (np.arange(len(self.texts)) >= first)
        places = np.flatnonzero(self.is_usual)
        _, firsts = np.unique(copy_numbers(self.texts[at] for at in places), return_index=True)
        self.distinct = places[firsts]  # the usual documents, with each copy once

    def passages(self) -> Iterator[tuple[int, Document]]:
        """Each with its document's place."""
        first = 0
        for part in self.parts:
            for owner, each in zip(part.owners.tolist(), part.kept, strict=True):
                yield first + owner, each if isinstance(each, Document) else Document(each)
            first += len(part.texts)

    def uses(self, has: csr_array) -> np.ndarray:
        """For each term, how many of the distinct usual documents have it."""
        return has[self.distinct].sum(0)


def outliers_of(texts: Texts, reference: Texts | None, seed: int) -> Outliers:
    pool, size = _Pool(texts, reference), len(texts.texts)
    # A text of marks alone has no word, and those marks are what is odd about it.
    words = [words_of(text) or text.split() for text in pool.texts]
    # Stop words are a larger share of a short text's distinct words, and would hide its rare ones.
    content = [
        [*filter(None, own)] or every
        for own, every in zip(content_words(pool.texts), words, strict=True)
    ]
    sentences, by_sentence = _sentences(pool, words)
    signs = {
        "subject": _subject(pool, content, seed),
        "wording": _wording(pool, content),
        "repetition": _repetition(pool, words),
        "sentence": by_sentence,
    }
    scores = pd.DataFrame({name: sign.scores[:size] for name, sign in signs.items()})
    scores.loc[~texts.is_read, "wording"] = max(ODD, scores.max(axis=None))
    # Below ODD, the other two signs only tell ordinary documents from one another.
    foreign, is_odd = scores[["subject", "wording"]], scores.max(axis=1) >= ODD
    reasons = scores.idxmax(axis=1).where(is_odd, foreign.idxmax(axis=1))
    # Strange words also make a strange subject and strange sentences, so they are the cause.
    reasons[scores.wording >= ODD] = "wording"
    reasons[scores.repetition >= np.maximum(ODD, scores.wording)] = "repetition"
    table = {
        "row": texts.rows,
        "score": scores.max(axis=1).where(is_odd, (2 * scores.subject + scores.wording) / 3),
        "reason": reasons,
        "evidence": [signs[reason].evidence[at] for at, reason in enumerate(reasons)],
        "text": texts.texts,
    }
    sentences = sentences[sentences.index < size]
    sentences.insert(0, "row", texts.rows[sentences.index])
    return Outliers(pd.DataFrame(table), scores.set_axis(texts.rows).rename_axis("row"), sentences)


def _deviations(pool: _Pool, values: np.ndarray, least: float, noise: Any = 0.0) -> np.ndarray:
    """From the usual median, in a standard deviation that the outliers themselves do not widen.

    `noise` is the part of each value's variance that is known, such as from its text's length.
    """
    offsets, noise = values - np.median(values[pool.is_usual]), noise + np.zeros(len(values))
    spread = (1.4826 * np.median(np.abs(offsets[pool.is_usual]))) ** 2
    # Of a variance that `noise` would more than explain, each value has its share.
    if typical := np.median(noise[pool.is_usual]):
        noise = (noise - typical) * min(1.0, spread / typical)
    return offsets / np.sqrt(np.maximum(spread + noise, least**2))


def _subject(pool: _Pool, content: list[list[str]], seed: int) -> _Sign:
    """By its words. Its z_t counts only if that stands out, since the latents have no direction
    for a subject that is new to them, and put it beside the nearest that they know."""
    others = pool.distinct[sample_places(len(pool.distinct), _COMPARED, seed)]
    counts, terms = occurrences(
        [[part for word in own for part in word.split("-")] for own in content]
    )
    uses = pool.uses(counts.sign())
    tf_idf = TfidfTransformer(sublinear_tf=True).fit(counts[pool.distinct]).transform(counts)
    by_words = _likeness(pool, tf_idf, others, _BY_WORDS)
    by_words = _deviations(pool, -np.log(by_words + 0.1 * np.median(by_words[others]) + 1e-6), 0.1)
    by_latents = _likeness(pool, pool.means - pool.means[others].mean(0), others, _BY_LATENTS)
    by_latents = _deviations(pool, -by_latents, least=0.03)
    known = dict(zip(terms, uses + 1, strict=True))

    def own_words(each: list[str]) -> str:
        own = Counter(each)
        return ", ".join(sorted(own, key=lambda w: known.get(w, 1) / own[w] ** 2)[:_WORDS])

    scores = np.where(by_latents >= ODD, np.maximum(by_words, by_latents), by_words)
    return _Sign(scores, [*map(own_words, content)])


def _likeness(pool: _Pool, vectors: Any, others: np.ndarray, neighbours: int) -> np.ndarray:
    """Each document's mean cosine with its nearest neighbours among `others`."""
    search = NearestNeighbors(n_neighbors=min(neighbours + 1, len(others)), metric="cosine")
    with config_context(working_memory=128):
        cosines = 1 - search.fit(vectors[others]).kneighbors(vectors)[0]
    is_own = pool.is_usual & (cosines[:, 0] > 1 - 1e-6)  # the nearest is itself, or its copy
    return np.where(is_own, cosines[:, -neighbours:].mean(1), cosines[:, :neighbours].mean(1))


def _wording(pool: _Pool, content: list[list[str]]) -> _Sign:
    """How rare its distinct words are in the other documents, and in the training data."""
    has, terms = presence(content)
    counts, size = dict(zip(terms, pool.uses(has), strict=True)), len(pool.distinct)
    distinct = [[*dict.fromkeys(each)] for each in content]
    surprises = [
        np.log(size / (np.array([counts[w] - is_usual for w in each]).clip(min=0) + 0.1))
        for each, is_usual in zip(distinct, pool.is_usual.tolist(), strict=True)
    ]
    scores = _mean_deviations(pool, surprises, otherwise=np.log(10 * size))
    if (table := word_table_of(pool.model)) is not None:
        scores = _deviations(pool, scores + _rarity_in_training(pool, table), least=1.0)
    rarest = (sorted(each, key=counts.__getitem__)[:_WORDS] for each in distinct)
    return _Sign(scores, [", ".join(each) or "(no words)" for each in rarest])


def _rarity_in_training(pool: _Pool, table: WordTable) -> np.ndarray:
    """By Zipf's law, from each token's row. Row 0 has all that are too rare for a row."""
    rows, encoding = table.rows.cpu().numpy(), pool.model.decoder.tokenizer.encoding
    surprises = np.log(np.where(rows > 0, rows + 2, 10 * rows.max() + 10))
    tokens: list[set[int]] = [set() for _ in pool.texts]
    for owner, passage in pool.passages():
        tokens[owner].update(encoding(passage).tokens.tolist())
    return _mean_deviations(pool, [surprises[[*own]] for own in tokens], otherwise=surprises.max())


def _mean_deviations(pool: _Pool, values: list[np.ndarray], otherwise: float) -> np.ndarray:
    """Of each document's mean value, which is the noisier the fewer it has."""
    means = np.array([each.mean() if len(each) else otherwise for each in values])
    variance = np.concatenate([values[at] for at in pool.distinct]).var()
    return _deviations(pool, means, least=0.1, noise=variance / np.maximum([*map(len, values)], 1))


def _repetition(pool: _Pool, words: list[list[str]]) -> _Sign:
    """The share of its runs of three words that it has had before."""
    triples = [Counter(zip(each, each[1:], each[2:], strict=False)) for each in words]
    shares = np.array([(each.total() - len(each)) / (each.total() + 2) for each in triples])
    commonest = (each.most_common(1) for each in triples)
    evidence = ["".join(f'"{" ".join(run)}", {n} times' for run, n in each) for each in commonest]
    return _Sign(_deviations(pool, shares, least=0.05), evidence)


def _sentences(pool: _Pool, words: list[list[str]]) -> tuple[pd.DataFrame, _Sign]:
    owners, parts, tokens = map(list, zip(*_split(pool), strict=True))
    counts, size = Counter(w for at in pool.distinct for w in {*words[at]}), len(pool.distinct)
    is_usual = pool.is_usual[owners]
    matrix, terms = presence([words_of(each) for each in parts])
    rarity = np.log((size + 1) / (np.array([counts[each] for each in terms]) + 1))
    lexical = matrix * rarity
    alike = _SHARED_WORDS * _like_the_rest(csr_array(lexical), np.array(owners))
    if (table := word_table_of(pool.model)) is not None:
        vectors = _vectors(table, tokens, is_usual)
        alike += _like_the_rest(vectors, np.array(owners))
    lengths = np.bincount(owners, minlength=len(pool.texts))
    is_judged = lengths[owners] >= _LEAST_SENTENCES
    # A sentence with more rare words would have had more chances to share one.
    weights = np.sqrt(np.asarray((lexical * lexical).sum(1)).ravel())
    usual = np.quantile(alike[is_judged & is_usual], 0.2) if any(is_judged & is_usual) else 0.0
    oddness = (usual - alike) * weights * is_judged
    found = pd.DataFrame({"text": parts, "score": oddness}, owners)
    found.insert(0, "position", found.groupby(level=0).cumcount())
    worst = found[is_judged].sort_values("score").groupby(level=0).tail(1)
    scores, evidence = np.zeros(len(lengths)), np.full(len(lengths), "", dtype=object)
    if len(known := worst.score[pool.is_usual[worst.index]]):
        # The worst of several has a long tail, so its spread is that of the upper half.
        middle, upper = known.quantile([0.5, 0.9])
        spread = max((upper - middle) / 1.28, 0.1 * np.median(weights[is_usual]), 1e-9)
        found["score"] = (found.score - middle) / spread * is_judged
        scores[worst.index], evidence[worst.index] = (worst.score - middle) / spread, worst.text
    return found, _Sign(np.where(lengths >= _LEAST_SENTENCES, scores, np.nan), [*evidence])


def _split(pool: _Pool) -> Iterator[tuple[int, str, Any]]:
    """Each sentence's input, text and tokens. Only a model of ours gives the last."""
    model = pool.model
    for owner, document in pool.passages():
        if isinstance(model, TextModel):
            encoding = model.decoder.tokenizer.encoding(document)
            breaks, tokens = encoding.text_breaks, np.split(encoding.tokens, encoding.token_breaks)
        else:
            breaks = np.array(document.sentence_breaks(DEFAULT_SPLITTER), dtype=int)
            tokens = [breaks[:0]] * (len(breaks) + 1)
        for (start, end), own in zip(pairwise([0, *breaks, None]), tokens, strict=True):
            yield owner, document.text[start:end].strip(), own


def _vectors(table: WordTable, sentences: list[np.ndarray], is_usual: np.ndarray) -> np.ndarray:
    """Each sentence as a sum of the model's word vectors, with more weight on rarer words."""
    rows, vectors = table.rows.cpu().numpy(), table.weight.detach().cpu().float().numpy()
    matrix, used = presence([rows[each].tolist() for each in sentences])
    uses = matrix[is_usual].sum(0)
    rarity = np.log((is_usual.sum() + 1) / (uses + 1)) * (np.array(used) > 0)  # row 0 is no word
    own = vectors[used] - uses @ vectors[used] / uses.sum()
    return matrix @ (rarity[:, None] * normalize(own))


def _like_the_rest(vectors: Any, owners: np.ndarray) -> np.ndarray:
    """The cosine of each sentence with the sum of the others in its document."""
    places = np.arange(len(owners))
    totals = csr_array((np.ones(len(owners)), (owners, places))) @ vectors

    def dots(one: Any, other: Any) -> np.ndarray:
        return np.asarray((one * other).sum(1)).ravel()

    own, shared = dots(vectors, vectors), np.zeros(len(owners))
    for some in np.array_split(places, 1 + len(places) // 4096):  # to bound the memory
        shared[some] = dots(vectors[some], totals[owners[some]])
    rest = dots(totals, totals)[owners] - 2 * shared + own
    return (shared - own) / np.sqrt((own * rest).clip(min=1e-9))
