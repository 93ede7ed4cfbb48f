"""What do the latents hold? Neighbours by z_t, and the fields of the data that it predicts."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from ppl_models.analysis.sampling import Mean
from ppl_models.data.fields import label_of
from ppl_models.errors import InputError
from ppl_models.run.posterior import Posterior, mended
from ppl_models.run.views import Shown

_FOLDS = 5
MISSING = "(none)"


@dataclass(frozen=True, repr=False)
class Neighbours(Shown):
    """table: the `row`, `cosine` and `text` of the document itself, and then of the nearest."""

    table: pd.DataFrame
    site: str

    @property
    def title(self) -> str:
        return f"Nearest to row {self.table.row.iloc[0]}, by {self.site}"

    def tables(self) -> dict[str, pd.DataFrame]:
        has_texts = self.table.text.astype(bool).any()
        return {self.title: self.table if has_texts else self.table.drop(columns="text")}

    def __repr__(self) -> str:
        return f"{self.title}\n{self.table.to_string(index=False, max_colwidth=70)}"


@dataclass(frozen=True, repr=False)
class Probe(Shown):
    """From 0 to 1: the held-out accuracy from a site, and that of guessing the commonest value."""

    site: str
    field: str
    classes: int
    documents: int
    accuracy: Mean
    commonest: Mean

    title = "What do the latents hold?"

    @property
    def verdict(self) -> str:
        return (
            f'{self.site} predicts "{self.field}" for {self.accuracy.value:.0%} of held-out '
            f"documents, where guessing the commonest of its {self.classes} values gets "
            f"{self.commonest.value:.0%}."
        )

    def figures(self) -> dict[str, str]:
        def percent(mean: Mean) -> str:
            return f"{mean.value:.1%} ± {mean.se:.1%}"

        over = f"over {self.documents:,} documents"
        return {
            f"accuracy from {self.site}": f"{percent(self.accuracy)}, {over}",
            "of the commonest value": percent(self.commonest),
        }


def place_of(posterior: Posterior, row: int | None) -> int:
    """Of the document in this row, or else of the first. A long one's is its first piece's."""
    places = posterior.sources.first
    if row is not None:
        places = places[posterior.labels().row.to_numpy()[places] == row]
        if len(places) != 1:
            raise InputError(f"{len(places)} documents of this posterior have the row {row}.")
    return int(places[0])


def global_site(posterior: Posterior) -> str:
    """z_t, or else the first site with one value for each document."""
    return "z_t" if "z_t" in posterior.by_document else posterior.by_document[0]


def local_site(posterior: Posterior) -> str:
    """z, or else the first site with a vector for each sentence."""
    return "z" if "z" in posterior.by_sentence else posterior.by_sentence[0]


def global_means(posterior: Posterior) -> tuple[str, np.ndarray]:
    """The site z_t, or else the first with one value for a document, and its means as a matrix."""
    if not posterior.by_document:
        raise InputError("This takes a site with one value for each document, and there is none.")
    mean = posterior[site := global_site(posterior)].mean
    return site, mean.reshape(len(mean), -1).numpy()


def field_values(posterior: Posterior, field: str) -> pd.Series:
    fields = posterior.fields()
    if field not in fields:
        has = ", ".join(map(str, fields)) or "none"
        raise InputError(f'The documents have no field "{field}" (they have: {has}).')
    return fields[field]


def as_labels(values: pd.Series) -> pd.Series:
    return values.astype(object).map(lambda value: mended(label_of(value)) or MISSING)


def nearest(posterior: Posterior, row: int | None = None, n: int = 5) -> Neighbours:
    """The documents nearest to one, by the cosine of their means of z_t, taken from the centre.

    Args:
        posterior: From `Run.posterior`. Without a z_t, its first site for whole documents is used.
        row: The document's row in its file, if it is not the first document.
        n: How many neighbours.

    Returns:
        A `table` of the document itself and then its neighbours.

    Examples:
        >>> len(ppl.analysis.nearest(run.posterior(corpus[:5]), n=2).table)
        3
    """
    posterior = posterior.whole()
    at, (site, means) = place_of(posterior, row), global_means(posterior)
    if means.shape[1] == 1:
        raise InputError(f'nearest compares directions, and "{site}" has only one dimension.')
    directions = normalize(means - means.mean(0))
    table = posterior.labels().assign(cosine=directions @ directions[at])
    others = table.drop(at).nlargest(n, "cosine")
    return Neighbours(pd.concat([table.loc[[at]], others])[["row", "cosine", "text"]], site)


def probe(posterior: Posterior, field: str, *, seed: int = 0) -> Probe:
    """Logistic regression from z_t's mean to the field's value, over the documents that have one.

    Copies of a text count once, since one would give away another.

    Args:
        posterior: From `Run.posterior`. Without a z_t, its first site for whole documents is used.
        field: A column of the data whose values repeat.
        seed: Of the folds.

    Returns:
        The cross-validated `accuracy`, and that of guessing the `commonest` value.

    Examples:
        >>> ppl.analysis.probe(run.posterior(labelled), "kind").classes
        2
    """
    posterior = posterior.whole()
    values, (site, means) = field_values(posterior, field), global_means(posterior)
    return probe_of(site, field, means, values, posterior.labels().text.tolist(), seed)


def probe_of(
    site: str, field: str, means: np.ndarray, values: pd.Series, texts: list[str], seed: int
) -> Probe:
    labels = as_labels(values)
    used = (labels != MISSING).to_numpy() & ~pd.Series(texts, dtype=object).duplicated().to_numpy()
    x, y = means[used], labels[used].to_numpy(dtype=str)
    counts = labels[used].value_counts()
    if (counts >= _FOLDS).sum() < 2 or len(y) < 4 * _FOLDS or len(counts) > len(y) / 2:
        raise InputError(
            f'"{field}" has {len(counts):,} values in {len(y):,} documents. To predict it takes '
            f"{4 * _FOLDS} documents or more, and values that repeat: two, {_FOLDS} times each."
        )
    folds = KFold(_FOLDS, shuffle=True, random_state=seed % 2**32)
    tuned = GridSearchCV(LogisticRegression(max_iter=300), {"C": [0.01, 0.1, 1]}, cv=KFold(3))
    order = np.random.default_rng(seed % 2**63).permutation(len(y))  # files are often sorted
    with warnings.catch_warnings():  # of values too rare for every fold, which are then missed
        warnings.filterwarnings("ignore", module="sklearn")
        classifier = make_pipeline(StandardScaler(), tuned)
        guesses = cross_val_predict(classifier, x[order], y[order], cv=folds)
    accuracy, commonest = Mean.of(guesses == y[order]), Mean.of(y == counts.idxmax())
    return Probe(site, field, len(counts), len(y), accuracy, commonest)
