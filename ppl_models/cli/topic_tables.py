"""The tables that `ppl-models topics` writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.analysis.topics import Topics


def topic_table(topics: Topics) -> pd.DataFrame:
    table = topics.table.reset_index()[["topic", "name", "share", "stability"]].round(4)
    return table.assign(
        words=topics.table.words.map(", ".join),
        examples=[", ".join(f"row {row}" for row in rows) for rows in topics.table.examples],
        typical_passage=topics.quotes,
    )


def document_table(topics: Topics, cells: Sequence[Mapping[Any, Any]]) -> pd.DataFrame:
    """`cells` has each document's own columns, which keep their names if those are free."""
    is_read = topics.texts.is_read
    ours = pd.DataFrame(
        {
            "row": topics.rows,
            "topic": pd.Series(topics.labels, dtype="Int64").where(is_read),
            "name": np.where(is_read, np.array(topics.names, dtype=object)[topics.labels], None),
            "probability": topics.probabilities.max(1).round(4),
        }
    )
    shares = pd.DataFrame(topics.probabilities.round(4)).add_prefix("topic_")
    theirs = pd.DataFrame(cells, dtype=object).rename(columns=str)
    for name in theirs.columns.intersection([*ours, *shares]):
        free = f"{name} (data)"
        while free in theirs:
            free += " (data)"
        theirs = theirs.rename(columns={name: free})
    return pd.concat([ours, theirs, shares], axis=1)


def passage_table(topics: Topics) -> pd.DataFrame:
    table = topics.passages.round(4)
    table.insert(4, "name", [topics.names[at] for at in table.topic])
    return table.assign(text=[*map(topics.texts.passage, table.index)])
