"""`compare`: several guides on one model, in one table."""

import time
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd

from ppl_models.errors import InputError
from ppl_models.infer.traces import Guide
from ppl_models.run.config import EvalConfig
from ppl_models.run.evaluate import evaluate
from ppl_models.run.protocol import Model, ScoresItself, kept_by, kind_of, require_model
from ppl_models.run.scores import LooseWarning


def compare(
    model: Model,
    guides: Mapping[str, Guide],
    documents: Any,
    *,
    particles: int = 32,
    estimator: Literal["is", "smc"] = "is",
    refine: int = 0,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Score several guides of one model on the same documents.

    Args:
        model: Model model with latents.
        guides: By the names that their rows get.
        documents: A corpus, or whatever else the model takes as data.
        particles, estimator, seed, progress: As for `Run.evaluate`.
        refine: If above 0, each guide has a second row for this many steps of refinement.

    Returns:
        A row for each guide, in nats a document. The columns are `elbo`, `log_likelihood`, their
        `gap`, the median `ess`, the share of `loose` estimates and `seconds` for all documents.
        `se` is the standard error of a row's difference in log_likelihood from the first. For
        `LinearGaussian` there is also the `exact` log p(x).

    Example:
        >>> guides = {"trained": guide, "new": ppl.guides.Flow(model)}
        >>> list(ppl.compare(model, guides, corpus[:2], particles=2).index)
        ['trained', 'new']
    """
    config = EvalConfig.pick(locals())
    if not isinstance(guides, Mapping) or not guides:
        raise InputError('Give the guides by name, such as {"mine": guide, "theirs": other}.')
    require_model(model)
    if isinstance(model, ScoresItself):
        raise InputError(f"A model of the kind {kind_of(model)} has no guides to compare.")
    kept, rows = kept_by(model, documents), {}
    for name, guide in guides.items():
        for steps in sorted({0, config.refine}):
            began = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=LooseWarning):  # it has a column
                scores = evaluate(
                    model, guide, kept[:], config.model_copy(update={"refine": steps})
                )
            seconds = time.perf_counter() - began
            rows[f"{name}, refined" if steps else name] = (scores.per_document, seconds)
    return comparison(rows)


def comparison(rows: Mapping[str, tuple[pd.DataFrame, float]]) -> pd.DataFrame:
    """From each row's `per_document` table, and the seconds that it took."""
    first, _ = next(iter(rows.values()))
    table = [
        {
            "elbo": each.elbo.mean(),
            "log_likelihood": each.log_likelihood.mean(),
            "se": (each.log_likelihood - first.log_likelihood).sem(),
            **({"exact": each.exact.mean()} if "exact" in each else {}),
            "gap": (each.log_likelihood - each.elbo).mean(),
            "ess": each.ess.median(),
            "loose": each.loose.mean(),
            "seconds": seconds,
        }
        for each, seconds in rows.values()
    ]
    return pd.DataFrame(table, index=pd.Index(list(rows), name="guide"))
