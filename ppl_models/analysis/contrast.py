"""How do two groups of documents differ, in their topics and in their words?"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ppl_models.analysis.group_shares import Shares
from ppl_models.analysis.reading import Texts, excerpt
from ppl_models.analysis.topics import Topics, given_or_found
from ppl_models.analysis.vocabulary import joined
from ppl_models.data.fields import label_of
from ppl_models.errors import InputError
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_WORDS, _CANDIDATES = 10, 100  # for each group


@dataclass(frozen=True, repr=False, eq=False)
class Contrast(Shown):
    """Each `difference` is a share in group a minus that in b, with a 95% interval.

    Attributes:
        table: A row for each topic: its `words`, `share_a`, `share_b`, `difference`, `low`, `high`.
        words: The same for the words that differ most surely. A share is of the documents that have
            the `word`. Their intervals allow for all the words among which they were chosen.
        names, sizes: Of the two groups.
    """

    table: pd.DataFrame
    words: pd.DataFrame
    topics: Topics
    names: tuple[str, str]
    sizes: tuple[int, int]

    @property
    def title(self) -> str:
        return f"How does {self.names[0]} differ from {self.names[1]}?"

    @property
    def clear(self) -> pd.DataFrame:
        """The rows of `table` whose intervals exclude zero, from the largest difference down."""
        return self.table.query("low > 0 or high < 0").sort_values("difference", ascending=False)

    @property
    def verdict(self) -> str:
        clear, parts = self.clear, []
        for how, own in (("more", clear[clear.low > 0]), ("less", clear[clear.high < 0][::-1])):
            each = [
                f"{self.topics.names[e.Index]} ({e.share_a:.0%} against {e.share_b:.0%})"
                for e in own.head(2).itertuples()
            ]
            if each:
                parts.append(f"It has {how} of: {'; '.join(each)}.")
        return " ".join(parts) or "No topic's share clearly differs."

    def figures(self) -> dict[str, str]:
        rows = {}
        for name, size, sign in zip(self.names, self.sizes, (1, -1), strict=True):
            words = ", ".join(self.words.word[sign * self.words.difference > 0])
            rows[name] = f"{size:,} documents" + (
                f"; more often {excerpt(words, 200)}" if words else ""
            )
        return rows

    def tables(self) -> dict[str, pd.DataFrame]:
        clear = self.clear
        shown = {
            "topic": [f"{at}: {self.topics.names[at]}" for at in clear.index],
            "share in the first": clear.share_a.map("{:.1%}".format),
            "in the second": clear.share_b.map("{:.1%}".format),
            "difference in points, with its 95% interval": [
                f"{100 * e.difference:+.1f} ({100 * e.low:+.1f} to {100 * e.high:+.1f})"
                for e in clear.itertuples()
            ],
        }
        return {"The topics that clearly differ": pd.DataFrame(shown)} if len(clear) else {}


def contrast(
    run: Run,
    corpus: Any,
    by: str,
    a: Any,
    b: Any = None,
    k: int | None = None,
    *,
    topics: Topics | None = None,
    cluster: str | None = None,
    seed: int = 0,
) -> Contrast:
    """Compare two groups of documents by their shares of each topic, and by their words.

    Args:
        run: As for `topics`.
        corpus: Unless `topics` are given, they are found over all of its documents.
        by: The field that tells the groups.
        a: Its value in the first group, or a list or an array of values.
        b: The same for the second. If it is not given, that is all other documents with a value.
        topics: Existing ones, which are not fitted again.
        cluster: A field whose groups are the independent units, such as the author. Without it,
            each document is one.
        k, seed: As for `topics`.

    Returns:
        A `table` with each topic's `words`, its `difference` in share, and that one's 95% interval
        from `low` to `high`. The intervals cover the sampling of units and their posteriors.

    Examples:
        >>> found = ppl.analysis.contrast(run, labelled, by="kind", a="a", b="b", k=2)
        >>> bool((found.table.low < found.table.high).all())
        True
    """
    if topics is not None and not (isinstance(topics, Topics) and k in (None, topics.k)):
        raise InputError("Give either k, a number, or topics, the result of analysis.topics.")
    found = given_or_found(run, corpus, k if topics is None else topics, seed)
    return contrast_of(found, groups_of(found.texts, by, a, b), cluster)


def groups_of(texts: Texts, by: str, a: Any, b: Any) -> dict[str, np.ndarray]:
    """Each group's documents, by its name."""
    labels = texts.labels(by)
    counts, groups = Counter(labels[labels != ""]), {}
    for value in (a, b) if b is not None else (a,):
        wanted = [*map(label_of, value if pd.api.types.is_list_like(value) else [value])]
        for label in (each for each in wanted or [""] if each not in counts):
            some = ", ".join(name for name, _ in counts.most_common(20))
            more = ", ..." if len(counts) > 20 else ""
            raise InputError(f'No document has {by} = "{label}". Its values: {some}{more}.')
        groups[f"{by} = {' or '.join(wanted)}"] = np.isin(labels, wanted)
    if b is None:
        groups["the others"] = (labels != "") & ~next(iter(groups.values()))
    masks = [*groups.values()]
    if len(masks) < 2 or (masks[0] & masks[1]).any() or not masks[1].any():
        raise InputError("A contrast takes two groups of documents that have none in common.")
    return groups


def contrast_of(topics: Topics, groups: dict[str, np.ndarray], cluster: str | None) -> Contrast:
    (name_a, a), (name_b, b) = groups.items()
    shares = Shares.of(topics.texts, topics.by_passage, cluster)
    table = differences(shares, a, b).rename_axis("topic")
    table.insert(0, "words", topics.table.words.to_numpy())
    words = _differing_words(topics.texts, shares, a, b)
    return Contrast(table, words, topics, (name_a, name_b), (int(a.sum()), int(b.sum())))


def differences(shares: Shares, a: np.ndarray, b: np.ndarray, among: int = 1) -> pd.DataFrame:
    each = pd.DataFrame({"share_a": shares.mean[a].mean(0), "share_b": shares.mean[b].mean(0)})
    found = shares.estimate([a, b], [1, -1], among)
    return each.join(found.rename(columns={"estimate": "difference"}))


def _differing_words(texts: Texts, shares: Shares, a: np.ndarray, b: np.ndarray) -> pd.DataFrame:
    vocabulary = texts.vocabulary
    shape = len(texts.documents), len(texts.distinct)
    owning = csr_array((np.ones(len(texts.owners)), (texts.owners, texts.originals)), shape)
    has = (owning @ vocabulary.matrix).sign()  # [documents, terms]
    in_a, in_b = ((has.T @ group + 1) / (group.sum() + 2) for group in (a, b))
    z = (in_a - in_b) / np.sqrt(in_a * (1 - in_a) / a.sum() + in_b * (1 - in_b) / b.sum())
    tables = []
    for sign, uses in ((1, in_a), (-1, in_b)):
        best = np.argsort(-sign * z, kind="stable")[:_CANDIDATES]
        present = has[:, best].toarray()
        own = shares._replace(mean=present, variance=np.zeros_like(present))
        table = differences(own, a, b, among=max(1, len(z))).set_axis(best)
        sure = best[(table.low > 0) if sign > 0 else (table.high < 0)]
        tables.append(table.loc[vocabulary.distinct(sure, uses, _WORDS)])
    words = pd.concat(tables)
    words.insert(0, "word", [joined(vocabulary.terms[at]) for at in words.index])
    return words.reset_index(drop=True)
