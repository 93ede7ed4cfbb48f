"""What do the latents hold? Neighbours by z_t, and the fields of the data that it predicts."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from ppl_models.analysis.sampling import Mean
from ppl_models.data.pieces import first_pieces
from ppl_models.errors import InputError
from ppl_models.runs.posterior import Posterior, mended
from ppl_models.runs.views import Shown

_FOLDS = 5
MISSING = "(none)"


@dataclass(frozen=True, repr=False)
class Neighbours(Shown):
    """table: the `row`, `cosine` and `text` of the document itself, and then of the nearest."""

    table: pd.DataFrame

    @property
    def title(self) -> str:
        return f"Nearest to row {self.table.row.iloc[0]}, by z_t"

    def tables(self) -> dict[str, pd.DataFrame]:
        return {self.title: self.table}

    def __repr__(self) -> str:
        return f"{self.title}\n{self.table.to_string(index=False, max_colwidth=70)}"


@dataclass(frozen=True, repr=False)
class Probe(Shown):
    """From 0 to 1: the held-out accuracy from z_t, and that of guessing the commonest value."""

    field: str
    classes: int
    documents: int
    accuracy: Mean
    commonest: Mean

    title = "What do the latents hold?"

    @property
    def verdict(self) -> str:
        return (
            f'z_t predicts "{self.field}" for {self.accuracy.value:.0%} of held-out documents, '
            f"where guessing the commonest of its {self.classes} values gets "
            f"{self.commonest.value:.0%}."
        )

    def figures(self) -> dict[str, str]:
        def percent(mean: Mean) -> str:
            return f"{mean.value:.1%} ± {mean.se:.1%}"

        return {
            "accuracy from z_t": f"{percent(self.accuracy)}, over {self.documents:,} documents",
            "of the commonest value": percent(self.commonest),
        }


def place_of(posterior: Posterior, row: int | None) -> int:
    if row is None:
        return 0
    rows = posterior.labels("z_t").row.tolist()
    if (count := len({*first_pieces(rows)[np.equal(rows, row)]})) != 1:
        raise InputError(f"{count} documents of this posterior have the row {row}.")
    return rows.index(row)  # of a split document, its first piece


def field_values(posterior: Posterior, field: str) -> pd.Series:
    fields = posterior.fields()
    if field not in fields:
        has = ", ".join(map(str, fields)) or "none"
        raise InputError(f'The documents have no field "{field}" (they have: {has}).')
    return fields[field]


def as_labels(values: pd.Series) -> pd.Series:
    def label(value: Any) -> str:
        if isinstance(value, list | dict | np.ndarray):
            return mended(json.dumps(value, default=str, ensure_ascii=False))
        return MISSING if pd.isna(value) or value == "" else str(value)

    return values.convert_dtypes().astype(object).map(label)


def nearest(posterior: Posterior, row: int | None = None, n: int = 5) -> Neighbours:
    """By the cosine of z_t's means, taken from their centre. By default, to the first."""
    at, means = place_of(posterior, row), posterior.z_t.mean.numpy()
    directions = normalize(means - means.mean(0))
    table = posterior.labels("z_t").assign(cosine=directions @ directions[at])
    others = table.drop(at).nlargest(n, "cosine")
    return Neighbours(pd.concat([table.loc[[at]], others])[["row", "cosine", "text"]])


def probe(posterior: Posterior, field: str, *, seed: int = 0) -> Probe:
    """Logistic regression from z_t's mean to the field's value, over the documents that have one.

    Copies of a text and the pieces of a split one count once, since one would give away another.
    """
    labels = as_labels(field_values(posterior, field))
    about = posterior.labels("z_t")
    used = ((labels != MISSING) & ~about.text.duplicated() & (about.row.diff() != 0)).to_numpy()
    x, y = posterior.z_t.mean.numpy()[used], labels[used].to_numpy(dtype=str)
    counts = labels[used].value_counts()
    if (counts >= _FOLDS).sum() < 2 or len(y) < 4 * _FOLDS or len(counts) > len(y) / 2:
        raise InputError(
            f'"{field}" has {len(counts):,} values in {len(y):,} documents. To predict it takes '
            f"{4 * _FOLDS} documents or more, and values that repeat: two, {_FOLDS} times each."
        )
    folds = KFold(_FOLDS, shuffle=True, random_state=seed % 2**32)
    tuned = GridSearchCV(LogisticRegression(max_iter=300), {"C": [0.01, 0.1, 1]}, cv=KFold(3))
    order = np.random.default_rng(seed % 2**63).permutation(len(y))  # files are often sorted
    guesses = cross_val_predict(
        make_pipeline(StandardScaler(), tuned), x[order], y[order], cv=folds
    )
    accuracy, commonest = Mean.of(guesses == y[order]), Mean.of(y == counts.idxmax())
    return Probe(field, len(counts), len(y), accuracy, commonest)
