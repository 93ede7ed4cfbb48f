"""How do two groups of documents differ, in their topics and in their words?"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.analysis.reading import Texts, excerpt, read_texts
from ppl_models.analysis.topics import Z_95, Topics, adjusted, topics_of
from ppl_models.analysis.words import joined
from ppl_models.data.fields import label_of
from ppl_models.errors import InputError
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_WORDS = 10  # for each group
_SHOWN = 4  # topics at each end


@dataclass(frozen=True, repr=False)
class Contrast(Shown):
    """Each `difference` is a share in group a less that in b, with a 95% interval.

    Attributes:
        table: A row for each topic: its `words`, `share_a`, `share_b`, `difference`, `low`, `high`.
        words: The same for the words that differ most surely. A share is of the documents that have
            the `word`. They are chosen among thousands, so their intervals are too hopeful.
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
    def verdict(self) -> str:
        table, parts = self.table, []
        sure = {"more": table[table.low > 0].nlargest(2, "difference")}
        sure["less"] = table[table.high < 0].nsmallest(2, "difference")
        for how, own in sure.items():
            each = (
                f"{self.topics.names[e.Index]} ({e.share_a:.0%} against {e.share_b:.0%})"
                for e in own.itertuples()
            )
            parts += [f"It has {how} of: {'; '.join(each)}."] * bool(len(own))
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
        ordered = self.table.sort_values("difference", ascending=False)
        ends = ordered.loc[[*dict.fromkeys([*ordered.index[:_SHOWN], *ordered.index[-_SHOWN:]])]]
        shown = {
            "topic": [f"{at}: {self.topics.names[at]}" for at in ends.index],
            "share in the first": ends.share_a.map("{:.1%}".format),
            "in the second": ends.share_b.map("{:.1%}".format),
            "difference in points, with its 95% interval": [
                f"{100 * e.difference:+.1f} ({100 * e.low:+.1f} to {100 * e.high:+.1f})"
                for e in ends.itertuples()
            ],
        }
        return {"The topics that differ most": pd.DataFrame(shown)}


def contrast(
    run: Run,
    corpus: Any,
    by: str,
    a: Any,
    b: Any = None,
    k: int | None = None,
    *,
    seed: int = 0,
) -> Contrast:
    """Compare two groups of documents by their shares of each topic, and by their words.

    Args:
        run: As for `topics`.
        corpus: Its topics are found over all documents, whichever group they are in.
        by: The field that tells the groups.
        a: Its value in the first group, or a list of values.
        b: The same for the second. If it is not given, that is all other documents with a value.
        k, seed: As for `topics`.

    Returns:
        A `table` with each topic's `words`, its `difference` in share, and that one's 95% interval
        from `low` to `high`. The intervals cover the sampling of documents and their posteriors.

    Examples:
        >>> found = ppl.analysis.contrast(run, labelled, by="kind", a="a", b="b", k=2)
        >>> bool((found.table.low < found.table.high).all())
        True
    """
    texts = read_texts(run, corpus, seed)
    groups = groups_of(texts, by, a, b)  # before the topics, since a value may be mistyped
    return contrast_of(topics_of(texts, k, seed), groups)


def groups_of(texts: Texts, by: str, a: Any, b: Any) -> dict[str, np.ndarray]:
    """Each group's documents, by its name."""
    labels = np.array([*map(label_of, texts.values(by))], dtype=object)
    counts, groups = Counter(labels[labels != ""]), {}
    for value in (a, b) if b is not None else (a,):
        wanted = [*map(label_of, value if isinstance(value, list | tuple | set) else [value])]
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


def contrast_of(topics: Topics, groups: dict[str, np.ndarray]) -> Contrast:
    (name_a, a), (name_b, b) = groups.items()
    table = differences(topics.probabilities, a, b)
    table.insert(0, "words", topics.table.words.to_numpy())
    vocabulary = topics.vocabulary
    words = differences(vocabulary.matrix, a, b)
    sureness, chosen = (words.difference / (words.high - words.low)).to_numpy(), []
    for sign, shares, is_sure in (
        (1, words.share_a, words.low > 0),
        (-1, words.share_b, words.high < 0),
    ):
        order = np.argsort(-sign * sureness, kind="stable")
        chosen += vocabulary.distinct(order[is_sure.to_numpy()[order]], shares.to_numpy(), _WORDS)
    words = words.iloc[chosen].reset_index(drop=True)
    words.insert(0, "word", [joined(vocabulary.terms[at]) for at in chosen])
    sizes = (int(a.sum()), int(b.sum()))
    return Contrast(table.rename_axis("topic"), words, topics, (name_a, name_b), sizes)


def differences(probabilities: Any, a: np.ndarray, b: np.ndarray) -> pd.DataFrame:
    """For each column, with the interval of Agresti and Caffo (2000)."""
    share_a, share_b = (probabilities.T @ (group / group.sum()) for group in (a, b))
    (one, variance), (other, more) = adjusted(share_a, a.sum(), 1), adjusted(share_b, b.sum(), 1)
    half, difference = Z_95 * np.sqrt(variance + more), share_a - share_b
    low, high = (
        np.minimum(one - other - half, difference),
        np.maximum(one - other + half, difference),
    )
    columns = {"share_a": share_a, "share_b": share_b, "difference": difference}
    return pd.DataFrame(columns | {"low": low.clip(min=-1), "high": high.clip(max=1)})
