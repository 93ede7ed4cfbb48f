"""Which documents do not belong, and why? Four signs, each measured against the whole corpus."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from ppl_models.analysis.reading import Texts, excerpt, read_texts
from ppl_models.analysis.words import is_content, presence, words_of
from ppl_models.data.config import DEFAULT_SPLITTER
from ppl_models.data.document import Document
from ppl_models.errors import counted
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.seeding import sample_places
from ppl_models.text.lexicon import WordTable
from ppl_models.text.model import TextModel, word_table_of

ODD = 4.0  # the score from which a document is called odd
_SHOWN, _WORDS = 10, 6
_NEIGHBOURS, _COMPARED = 5, 5000
_LEAST_SENTENCES = 3  # of two, neither is the odd one
_SHARED_WORDS = 3.0  # how much a sentence's very words count, beside their vectors


@dataclass(frozen=True, repr=False)
class Outliers(Shown):
    """A score counts deviations from the corpus's median, so it compares within one corpus alone.

    Attributes:
        table: A row for each document that was given: its `row`, its `score`, the `reason`, the
            words or the sentence responsible as `evidence`, and its `text`.
        scores: The same rows, with the score for each reason. `score` is the highest of them.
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
        if reasons.empty:
            return "No document stands far out from the others."
        each = ", ".join(f"{count:,} for {_FOR[reason]}" for reason, count in reasons.items())
        verb = "stands" if reasons.sum() == 1 else "stand"
        return f"{reasons.sum():,} of {counted(len(self.table), 'document')} {verb} out: {each}."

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
    "subject": "their subject",
    "wording": "their wording",
    "repetition": "repetition",
    "sentence": "a sentence that does not belong",
}


class _Sign(NamedTuple):
    scores: np.ndarray
    evidence: list[str]


def outliers(run: Run, corpus: Any, *, seed: int = 0) -> Outliers:
    """Score each document by how little it is like the others. No decoder runs.

    The reason is "subject" if its z_t has no near neighbours, "wording" if the others do not use
    its words, "repetition" if it repeats itself, and "sentence" if one of its sentences has little
    in common with the rest.

    Args:
        run: Of any model of text with a latent for each document.
        corpus: A corpus or strings, most of which are ordinary.
        seed: Of every random draw.

    Returns:
        A `table` with a row for each document, in their order. A higher `score` is odder.

    Examples:
        >>> table = ppl.analysis.outliers(run, [*corpus.texts, "Qwfp zxcv arst neio."]).table
        >>> table.reason.iloc[-1], table.evidence.iloc[-1]
        ('wording', 'qwfp, zxcv, arst, neio')
    """
    return outliers_of(read_texts(run, corpus, seed), seed)


def outliers_of(texts: Texts, seed: int) -> Outliers:
    # A text of marks alone has no word, and those marks are what is odd about it.
    words = [words_of(text) or text.split() for text in texts.texts]
    counts = Counter(
        w for own, new in zip(words, texts.is_first_copy, strict=True) if new for w in {*own}
    )
    size = int(texts.is_first_copy.sum())
    sentences, by_sentence = _sentences(texts, counts, size)
    signs = {
        "subject": _subject(texts, words, counts, seed),
        "wording": _wording(texts, words, counts, size),
        "repetition": _repetition(words),
        "sentence": by_sentence,
    }
    scores = pd.DataFrame({name: sign.scores for name, sign in signs.items()})
    scores.loc[~texts.codes.is_read, "wording"] = max(ODD, scores.max(axis=None))
    # Strange words also make a strange subject and strange sentences, so they are the cause.
    reasons = scores.assign(wording=scores.wording + ODD * (scores.wording >= ODD)).idxmax(axis=1)
    reasons[scores.repetition >= np.maximum(ODD, scores.wording)] = "repetition"
    table = {
        "row": texts.rows,
        "score": scores.max(axis=1),
        "reason": reasons,
        "evidence": [signs[reason].evidence[at] for at, reason in enumerate(reasons)],
        "text": texts.texts,
    }
    return Outliers(pd.DataFrame(table), scores.set_axis(texts.rows).rename_axis("row"), sentences)


def _deviations(values: np.ndarray, least: float, noise: Any = 0.0) -> np.ndarray:
    """From the median, in a standard deviation that the outliers themselves do not widen.

    `noise` is the part of each value's variance that is known, such as from its text's length.
    """
    offsets = values - np.median(values)
    spread = (1.4826 * np.median(np.abs(offsets))) ** 2
    typical = np.median(noise)
    # Of a variance that `noise` would more than explain, each value has its share.
    scaled = noise * min(1.0, spread / typical) if typical else noise
    return offsets / np.sqrt(np.maximum(spread - np.median(scaled) + scaled, least**2))


def _subject(texts: Texts, words: list[list[str]], counts: Counter[str], seed: int) -> _Sign:
    others = np.flatnonzero(texts.is_first_copy)
    others = texts.directions[others[sample_places(len(others), _COMPARED, seed)]]
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS + 1, len(others))).fit(others)
    distances = search.kneighbors(texts.directions)[0][:, -_NEIGHBOURS:]  # not to itself

    def own_words(each: list[str]) -> str:
        uses = Counter(filter(is_content, each))
        return ", ".join(sorted(uses, key=lambda word: counts[word] / uses[word] ** 2)[:_WORDS])

    # One less the cosine, in which a loose group has no more spread than a tight one.
    return _Sign(_deviations(distances.mean(1) ** 2 / 2, least=0.03), [*map(own_words, words)])


def _wording(texts: Texts, words: list[list[str]], counts: Counter[str], size: int) -> _Sign:
    """How rare its distinct words are in the other documents, and in the training data."""
    # Stop words are a larger share of a short text's distinct words, and would hide its rare ones.
    distinct = [[*dict.fromkeys([*filter(is_content, each)] or each)] for each in words]
    surprises = [np.log(size / (np.array([counts[w] for w in each]) - 0.9)) for each in distinct]
    means = np.array([each.mean() if len(each) else np.log(10 * size) for each in surprises])
    noise = np.concatenate(surprises).var() / np.maximum([*map(len, distinct)], 1)
    rarest = (sorted(each, key=counts.__getitem__)[:_WORDS] for each in distinct)
    evidence = [", ".join(each) or "(no words)" for each in rarest]
    scores = _deviations(means, least=0.1, noise=noise)
    if (table := word_table_of(texts.run.model)) is not None:
        scores = _deviations(scores + _rarity_in_training(texts, table), least=1.0)
    return _Sign(scores, evidence)


def _rarity_in_training(texts: Texts, table: WordTable) -> np.ndarray:
    """By Zipf's law, from each token's row. Row 0 has all that are too rare for a row."""
    rows, encoding = table.rows.cpu().numpy(), texts.run.model.decoder.tokenizer.encoding
    surprises = np.log(np.where(rows > 0, rows + 2, 10 * rows.max() + 10))
    tokens: list[set[int]] = [set() for _ in texts.texts]
    for owner, document in zip(texts.inputs.owners, texts.inputs.kept, strict=True):
        tokens[owner].update(encoding(document).tokens.tolist())
    each = [surprises[[*own]] if own else surprises.max(keepdims=True) for own in tokens]
    noise = np.concatenate(each).var() / np.array([*map(len, each)])
    return _deviations(np.array([*map(np.mean, each)]), least=0.1, noise=noise)


def _repetition(words: list[list[str]]) -> _Sign:
    """The share of its runs of three words that it has had before."""
    triples = [Counter(zip(each, each[1:], each[2:], strict=False)) for each in words]
    shares = np.array([(each.total() - len(each)) / (each.total() + 2) for each in triples])
    commonest = (each.most_common(1) for each in triples)
    evidence = ["".join(f'"{" ".join(run)}", {n} times' for run, n in each) for each in commonest]
    return _Sign(_deviations(shares, least=0.05), evidence)


def _sentences(texts: Texts, counts: Counter[str], size: int) -> tuple[pd.DataFrame, _Sign]:
    owners, parts, tokens = map(list, zip(*_split(texts), strict=True))
    matrix, terms = presence([words_of(each) for each in parts])
    rarity = np.log((size + 1) / (np.array([counts[each] for each in terms]) + 1))
    lexical = csr_array(matrix) * rarity
    alike = _SHARED_WORDS * _like_the_rest(csr_array(lexical), np.array(owners))
    if (table := word_table_of(texts.run.model)) is not None:
        vectors = _vectors(table, tokens)
        alike += _like_the_rest(vectors, np.array(owners))
    lengths = np.bincount(owners, minlength=len(texts.texts))
    is_judged = lengths[owners] >= _LEAST_SENTENCES
    # A sentence with more rare words would have had more chances to share one.
    weights = np.sqrt(np.asarray((lexical * lexical).sum(1)).ravel())
    usual = np.quantile(alike[is_judged], 0.2) if is_judged.any() else 0.0
    oddness = (usual - alike) * weights * is_judged
    found = pd.DataFrame({"row": texts.rows[owners], "text": parts, "score": oddness}, owners)
    found.insert(1, "position", found.groupby(level=0).cumcount())
    worst = found[is_judged].sort_values("score").groupby(level=0).tail(1)
    scores, evidence = np.zeros(len(lengths)), np.full(len(lengths), "", dtype=object)
    if len(worst):
        # The worst of several has a long tail, so its spread is that of the upper half.
        middle, upper = worst.score.quantile([0.5, 0.9])
        spread = max((upper - middle) / 1.28, 0.1 * np.median(weights), 1e-9)
        found["score"] = (found.score - middle) / spread * is_judged
        scores[worst.index], evidence[worst.index] = (worst.score - middle) / spread, worst.text
    return found, _Sign(np.where(lengths >= _LEAST_SENTENCES, scores, np.nan), [*evidence])


def _split(texts: Texts) -> Iterator[tuple[int, str, Any]]:
    """Each sentence's input, text and tokens. Only a model of ours gives the last."""
    model = texts.run.model
    for owner, document in zip(texts.inputs.owners.tolist(), texts.inputs.kept, strict=True):
        document = document if isinstance(document, Document) else Document(document)
        if isinstance(model, TextModel):
            encoding = model.decoder.tokenizer.encoding(document)
            breaks, tokens = encoding.text_breaks, np.split(encoding.tokens, encoding.token_breaks)
        else:
            breaks = np.array(document.sentence_breaks(DEFAULT_SPLITTER), dtype=int)
            tokens = [breaks[:0]] * (len(breaks) + 1)
        for (start, end), own in zip(pairwise([0, *breaks, None]), tokens, strict=True):
            yield owner, document.text[start:end].strip(), own


def _vectors(table: WordTable, sentences: list[np.ndarray]) -> np.ndarray:
    """Each sentence as a sum of the model's word vectors, with more weight on rarer words."""
    rows, vectors = table.rows.cpu().numpy(), table.weight.detach().cpu().float().numpy()
    matrix, used = presence([rows[each].tolist() for each in sentences])
    uses = matrix.T @ np.ones(len(sentences))
    rarity = np.log((len(sentences) + 1) / (uses + 1)) * (np.array(used) > 0)  # row 0 is no word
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
