"""The plots of topics. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

from ppl_models.analysis.contrast import Contrast
from ppl_models.analysis.drawing import COLOURS, GREY, LINES, MARKERS, axes_or_new, plain_legend
from ppl_models.analysis.effects import INTERCEPT, Effects
from ppl_models.analysis.reading import excerpt
from ppl_models.analysis.topics import Topics
from ppl_models.errors import InputError


def plot_contrast(result: Contrast, *, most: int = 8, ax: Axes | None = None) -> Axes:
    """The topics whose shares differ most between two groups, with their 95% intervals.

    Args:
        result: Of `contrast`.
        most: How many topics to show.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> ax = ppl.analysis.plot_contrast(ppl.analysis.contrast(run, labelled, "kind", "a", k=2))
    """
    table = result.table.rename(columns={"difference": "estimate"})
    ax = _intervals(table, result.topics, most, ax)
    first, second = (excerpt(name, 28) for name in result.names)
    ax.set_xlabel(f"share in {first}\nminus that in {second}, in points", parse_math=False)
    return ax


def plot_effects(
    result: Effects, term: str | None = None, *, most: int = 8, ax: Axes | None = None
) -> Axes:
    """One term's effect on the topics that it moves most, with 95% intervals.

    Args:
        result: Of `effects`.
        term: As its table names it. If it is not given, the first whose intervals are finite.
        most: How many topics to show.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> found = ppl.analysis.effects(ppl.analysis.topics(run, labelled, k=2), "kind")
        >>> ax = ppl.analysis.plot_effects(found, "kind[T.b]")
    """
    terms = [*result.table.term[np.isfinite(result.table.low)].unique()]
    if term is None:
        term = next((each for each in terms if each != INTERCEPT), INTERCEPT)
    if term not in terms:
        raise InputError(
            f'"{term}" is no term with a finite interval. These are: {", ".join(terms)}.'
        )
    table = result.table[result.table.term == term].set_index("topic")
    ax = _intervals(table, result.topics, most, ax)
    ax.set_xlabel(f"effect of {excerpt(term, 40)}\non the share, in points", parse_math=False)
    return ax


def _intervals(table: pd.DataFrame, topics: Topics, most: int, ax: Axes | None) -> Axes:
    """The largest estimates. Those that are clear come first, and the others are grey."""
    table = table.assign(is_clear=(table.low > 0) | (table.high < 0), size=table.estimate.abs())
    table = table.sort_values(["is_clear", "size"]).tail(most).sort_values("estimate")
    ax, places = axes_or_new(ax), range(len(table))
    colours = np.where(table.is_clear, COLOURS[0], GREY)
    ax.axvline(0, color="grey", linestyle=":")
    ax.hlines(places, 100 * table.low, 100 * table.high, color=colours)
    ax.scatter(100 * table.estimate, places, color=colours, zorder=2)
    names = [excerpt(topics.names[at], 32) for at in table.index]
    ax.set_yticks(places, names, fontsize="small", parse_math=False)
    return ax


def plot_shares(
    result: Topics,
    along: str,
    *,
    topics: Sequence[int] | None = None,
    bins: int = 8,
    cluster: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Topics' shares along a date or a number, with their 95% intervals.

    Args:
        result: Of `topics`.
        along: The field that holds the dates or numbers.
        topics: Their numbers. If not given, the four whose shares move most.
        bins: Into how many ranges the field is cut.
        cluster: As for `contrast`.
        ax: The axes to draw on, if not those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import pandas as pd
        >>> dated = ppl.Corpus.from_pandas(pd.DataFrame({"text": corpus.texts, "day": range(20)}))
        >>> ax = ppl.analysis.plot_shares(ppl.analysis.topics(run, dated, k=2), "day", bins=2)
    """
    by_topic = result.shares(along, bins=bins, cluster=cluster).groupby("topic")
    topics = by_topic.share.std().nlargest(4).index.tolist() if topics is None else topics
    if not {*topics} <= {*range(result.k)}:
        raise InputError(f"The topics are numbered from 0 to {result.k - 1}.")
    ax, styles = axes_or_new(ax), cycle(zip(COLOURS, MARKERS, cycle(LINES)))
    handles = []
    for topic, (colour, marker, line) in zip(topics, styles, strict=False):
        own = by_topic.get_group(topic)
        ax.fill_between(own["at"], 100 * own.low, 100 * own.high, color=colour, alpha=0.12, lw=0)
        handles += ax.plot(own["at"], 100 * own.share, line, color=colour, marker=marker)
    if pd.api.types.is_datetime64_any_dtype(by_topic.obj["at"]):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set_xlabel(excerpt(str(along), 40), parse_math=False)
    ax.set(ylabel="share of the documents, %", ylim=0)
    names = [excerpt(result.names[at], 28) for at in topics]
    place: Any = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
    plain_legend(ax, handles, names, ncols=2, fontsize="small", **place)
    return ax
