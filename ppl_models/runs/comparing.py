"""`compare`: several guides on one model, in one table."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ppl_models.errors import InputError
from ppl_models.infer.traces import Guide
from ppl_models.recipes import recipe_for
from ppl_models.recipes.options import Scoring
from ppl_models.recipes.scores import LooseWarning


def compare(
    model: Any, guides: Mapping[str, Guide], documents: Any, **options: Any
) -> pd.DataFrame:
    """A row for each named guide, in nats a document. The options are those of `Run.evaluate`.

    With `refine`, each guide has a second row for its refinement. The columns are `elbo`,
    `log_likelihood`, their `gap`, the median `ess`, the share of `loose` estimates and `seconds`
    for all documents. `se` is the standard error of a row's difference in log_likelihood from the
    first. For `LinearGaussian` there is also the `exact` log p(x).
    """
    if not isinstance(guides, Mapping) or not guides:
        raise InputError('Give the guides by name, such as {"mine": guide, "theirs": other}.')
    scoring, recipe = Scoring.parse(options), recipe_for(model)
    kept, rows = model.keep(documents), {}
    for name, guide in guides.items():
        for steps in sorted({0, scoring.refine}):
            began = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=LooseWarning):  # it has a column
                scores = recipe.evaluate(
                    model, guide, kept[:], scoring.model_copy(update={"refine": steps})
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
