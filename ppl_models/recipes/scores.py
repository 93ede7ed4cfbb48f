"""A pair's bounds on log p(x), for each document and summed over them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from ppl_models import processes
from ppl_models.errors import counted
from ppl_models.infer.check import require_valid
from ppl_models.infer.estimators import run_estimator
from ppl_models.infer.mode import in_mode
from ppl_models.infer.traces import Guide
from ppl_models.recipes.options import Scoring
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.logs import progress_bar

_SUMMED = "log_likelihood|elbo|reconstruction|kl_.*"


class LooseWarning(UserWarning):
    """A few particles have nearly all the weight."""


@dataclass(frozen=True)
class Scores:
    """Sums over the documents, in nats. `per_document` has a row for each, in their order.

    `ess` and `pareto_k` are medians, and `loose` counts the documents whose estimate they show to
    be loose.
    """

    documents: int
    log_likelihood: float
    elbo: float
    reconstruction: float
    ess: float
    pareto_k: float | None
    loose: int
    estimator: str
    particles: int
    refine: int
    seed: int
    per_document: pd.DataFrame = field(repr=False, compare=False)
    _conditions: dict[str, Any] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Every figure but the table."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}


def score_groups(
    model: Any,
    guide: Guide | None,
    groups: Sequence[tuple[int, Any]],
    kl_names: Mapping[str, str],
    scoring: Scoring,
) -> pd.DataFrame:
    """A row for each document. A group is a number to seed it by, and documents with no padding."""

    def score(group: tuple[int, Any]) -> pd.DataFrame:
        key, documents = group
        with seeded(derive_seed(scoring.seed, key), model.device):
            found = run_estimator(model, guide, model.collate(documents), scoring)
        bar.update(len(documents))
        columns = {
            "log_likelihood": found.log_likelihood,
            "elbo": found.elbo,
            "reconstruction": found.elbo + sum(found.kl.values()),
            **{name: found.kl[site] for site, name in kl_names.items()},
            "ess": found.ess,
            "pareto_k": found.pareto_k,
            "loose": found.loose,
        }
        return pd.DataFrame(columns)

    keys = [(key, len(documents)) for key, documents in groups]
    processes.require_alike(
        lambda: {**scoring.model_dump(exclude={"progress"}), "the data's hash": hash(tuple(keys))}
    )
    total = sum(len(documents) for _, documents in groups[processes.own_share()])
    with in_mode(model, guide, training=False):
        require_valid(model, guide, model.collate(groups[0][1][:2]))
        bar = progress_bar(total=total, desc="scoring", unit="doc", disable=not scoring.progress)
        with bar:
            return pd.concat(processes.shared_map(score, groups), ignore_index=True)


def summed(
    table: pd.DataFrame, scoring: Scoring, noun: str = "document", has_chain: bool = True
) -> dict[str, Any]:
    """The fields of `Scores`, and each KL. It warns if any estimate is loose."""
    ess, k, loose = table.ess.median(), table.pareto_k.dropna().median(), table.loose.sum()
    if loose:
        untried = {"smc": has_chain and scoring.estimator != "smc", "refine": not scoring.refine}
        warnings.warn(
            f"The estimate of log p(x) is loose for {loose:,} of {counted(len(table), noun)}"
            f": the median effective sample size is {ess:.1f} of {scoring.particles}"
            + ("" if math.isnan(k) else f", and the median Pareto k {k:.1f}")
            + ". It is still a lower bound. To tighten it, try "
            + " or ".join(["more particles", *filter(untried.get, untried)])
            + ".",
            LooseWarning,
            stacklevel=5,
        )
    return {
        "documents": len(table),
        **{name: float(column.sum()) for name, column in table.filter(regex=_SUMMED).items()},
        "ess": float(ess),
        "pareto_k": None if math.isnan(k) else float(k),
        "loose": int(loose),
        **scoring.model_dump(exclude={"progress"}),
        "per_document": table,
    }
