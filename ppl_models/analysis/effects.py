"""What goes with a topic? A regression of its share on the documents' fields."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from ppl_models.analysis.group_shares import Shares
from ppl_models.analysis.reading import Texts
from ppl_models.analysis.topics import Topics
from ppl_models.data.fields import is_date, is_number_or_date, numbers_of
from ppl_models.errors import InputError, counted, first_line, warn
from ppl_models.run.views import Shown

_YEAR = 365.2425 * 24 * 3600  # seconds
_SHOWN = 20
INTERCEPT = "Intercept"


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Shown):
    """table: each `topic` and `term`'s `estimate`, with its 95% interval from `low` to `high`."""

    table: pd.DataFrame
    topics: Topics
    formula: str
    documents: int
    units: int

    title = "What goes with each topic?"

    @property
    def clear(self) -> pd.DataFrame:
        """The rows whose intervals exclude zero, but for intercepts. The surest come first."""
        own = self.table[self.table.term != INTERCEPT].query("low > 0 or high < 0")
        sureness = (own.estimate.abs() / (own.high - own.low)).sort_values(ascending=False)
        return own.loc[sureness.index]

    @property
    def verdict(self) -> str:
        tried = int((self.table.term != INTERCEPT).sum())
        over = counted(self.documents, "document")
        over += f" in {self.units:,} clusters" if self.units < self.documents else ""
        return (
            f"Over {over}, {len(self.clear):,} of {counted(tried, 'interval')} exclude zero. "
            f"By chance alone, about {tried / 20:.0f} would."
        )

    def figures(self) -> dict[str, str]:
        return {"formula": self.formula}

    def tables(self) -> dict[str, pd.DataFrame]:
        rows = self.clear.head(_SHOWN)
        shown = {
            "topic": [f"{at}: {self.topics.names[at]}" for at in rows.topic],
            "term": rows.term.to_numpy(),
            "effect in points, with its 95% interval": [
                f"{100 * e.estimate:+.3g} ({100 * e.low:+.3g} to {100 * e.high:+.3g})"
                for e in rows.itertuples()
            ],
        }
        return {f"The {len(rows)} surest effects": pd.DataFrame(shown)} if len(rows) else {}


def effects(topics: Topics, formula: str, *, cluster: str | None = None) -> Effects:
    """Regress each topic's share of a document on that document's fields, by least squares.

    The intervals cover the sampling of documents or clusters, and which topic each passage is
    from. A term that rests on a single cluster has an infinite one.

    Args:
        topics: With the documents to study. For others, pass `topics.on(corpus)`.
        formula: Its right side, as statsmodels reads it, such as "party + bs(year, df=5)". It is
            run as Python. A field of numbers is a number, and one of dates is in years.
        cluster: A field whose groups are the independent units, such as the author.

    Returns:
        A `table` of each `topic`, `term`, `estimate`, `low` and `high`.

    Examples:
        >>> found = ppl.analysis.effects(ppl.analysis.topics(run, labelled, k=2), "kind")
        >>> found.table.term.tolist()[:2]
        ['Intercept', 'kind[T.b]']
    """
    from statsmodels.api import OLS  # it takes a second

    if not isinstance(topics, Topics):
        raise InputError("effects takes the result of analysis.topics, and then a formula.")
    shares, design = (
        Shares.of(topics.texts, topics.by_passage, cluster),
        _design(topics.texts, formula),
    )
    mean, variance, units = (each[design.index] for each in shares)
    x, k = design.to_numpy(float), topics.k
    fitted = OLS(mean, x).fit()
    estimates, residuals = (np.reshape(each, (-1, k)) for each in (fitted.params, fitted.resid))
    weights = np.linalg.pinv(x)  # estimates = weights @ shares
    variances = _jackknife(x, residuals, units) + weights**2 @ variance
    half = stats.t.ppf(0.975, _freedom(weights, units))[:, None] * np.sqrt(variances)
    ends = {"estimate": estimates, "low": estimates - half, "high": estimates + half}
    places = pd.MultiIndex.from_product([range(k), design.columns], names=["topic", "term"])
    table = pd.DataFrame({name: each.T.ravel() for name, each in ends.items()}, places)
    return Effects(table.reset_index(), topics, formula, len(x), len(np.unique(units)))


def _design(texts: Texts, formula: str) -> pd.DataFrame:
    """[documents, terms], for the documents that have every field of the formula."""
    import patsy

    if not isinstance(formula, str) or "~" in (right := formula.strip().removeprefix("~")):
        raise InputError('The formula is only the right side, such as "party + year".')
    used = [
        name
        for name in texts.field_names
        if re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", right)
    ]
    frame = pd.DataFrame({str(name): _column(texts, name) for name in used}, range(len(texts.rows)))
    try:
        names = patsy.EvalEnvironment([{"np": np}])
        design = patsy.dmatrix(right, frame[texts.is_read].dropna(), names, return_type="dataframe")
    except (patsy.PatsyError, SyntaxError, ValueError) as error:
        has = ", ".join(map(str, texts.field_names)) or "none"
        raise InputError(
            f'Cannot use the formula "{formula}": {first_line(error)}. The fields are: {has}.'
        ) from error
    if left_out := int(texts.is_read.sum()) - len(design):
        warn(f"Left out {counted(left_out, 'document')} that lack a field of the formula.")
    if not design.size or not np.isfinite(design.to_numpy()).all():
        raise InputError(f'The formula "{formula}" gives no terms, or some that are not finite.')
    if len(design) <= design.shape[1] or np.linalg.matrix_rank(design) < design.shape[1]:
        raise InputError(
            f'The {design.shape[1]:,} terms of "{formula}" cannot be told apart in these '
            f"{len(design):,} documents: one follows from the others. Leave out a field."
        )
    return design


def _column(texts: Texts, name: str) -> pd.Series:
    """A table's cells are text, so its numbers have to be found."""
    values, labels = texts.values(name), pd.Series(texts.labels(name), dtype=object)
    present = labels[labels != ""].unique()
    if not all(map(is_number_or_date, present)):
        return labels.where(labels != "", None)
    numbers = pd.Series(numbers_of(values, name))
    if any(map(is_date, present)):
        return 1970 + numbers / _YEAR
    return numbers


def _jackknife(x: np.ndarray, residuals: np.ndarray, units: np.ndarray) -> np.ndarray:
    """[terms, k]: the variance from leaving out each unit in turn, also known as CRV3.

    That of statsmodels refuses a design in which any term rests on one unit. Here only that term's
    variance is infinite.
    """
    basis, triangle = np.linalg.qr(x)
    to_terms, groups = np.linalg.inv(triangle), pd.Series(units).groupby(units).indices
    sizes = np.linalg.norm(to_terms, axis=1, keepdims=True)
    total = np.zeros((x.shape[1], residuals.shape[1]))
    for own in groups.values():
        left, roots, right = np.linalg.svd(basis[own], full_matrices=False)  # of the leverages
        is_needed, directions = roots > 1 - 1e-8, to_terms @ right.T
        gains = np.divide(roots, 1 - roots**2, out=np.zeros_like(roots), where=~is_needed)
        total += ((directions * gains) @ (left.T @ residuals[own])) ** 2
        total[(np.abs(directions[:, is_needed]) > 1e-6 * sizes).any(1)] = np.inf
    return total * (1 - 1 / max(len(groups), 2))


def _freedom(weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each term, after Satterthwaite: about how many units it rests on, less one."""
    each = pd.DataFrame(weights.T**2).groupby(units).sum().to_numpy()
    return (each.sum(0) ** 2 / (each**2).sum(0) - 1).clip(min=1)
