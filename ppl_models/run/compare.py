"""`compare`: several guides on one model, in one table."""

import math
import time
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from ppl_models.errors import InputError
from ppl_models.infer.config import Estimator
from ppl_models.infer.precision import remembering
from ppl_models.infer.traces import Guide
from ppl_models.protocol import Model, kind_of, optional_method, require_model
from ppl_models.run.config import EvalConfig
from ppl_models.run.documents import kept_by
from ppl_models.run.evaluate import evaluate, with_defaults
from ppl_models.run.scores import LooseWarning


@remembering()
def compare(
    model: Model,
    guides: Mapping[str, Guide],
    documents: Any,
    *,
    particles: int | None = None,
    estimator: Estimator | None = None,
    temperatures: int | None = None,
    refine: int = 0,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Score several guides of one model on the same documents, against one log p(x).

    With the estimator "ais", log p(x) is estimated once for each document, and each guide draws
    `particles` times for its ELBO. With another, each guide gives its own bound on log p(x), and
    the highest of them stands for it. If the corpus has latents, each guide has its own log p(x).

    Args:
        model: A model with latents.
        guides: By the names that their rows get.
        documents: A corpus, or whatever else the model takes as data.
        particles, estimator, temperatures, seed, progress: As for `Run.evaluate`.
        refine: If above 0, each guide has a second row for this many steps of refinement.

    Returns:
        A row for each guide, in nats a document. It has the `elbo`, and `kl_to_posterior`, which is
        log p(x) minus the ELBO. `elbo_se` is the standard error of the difference in either from
        the first row. `se` is the same for `log_likelihood`, or under annealing the Monte Carlo
        error of the one estimate that all rows share. docs/how-to/guides.md describes the rest.

    Examples:
        >>> guides = {"trained": guide, "new": ppl.guides.Flow(model)}
        >>> list(ppl.compare(model, guides, corpus[:2], particles=2).index)
        ['trained', 'new']
    """
    config = EvalConfig.of(
        particles=particles,
        estimator=estimator,
        temperatures=temperatures,
        refine=refine,
        seed=seed,
        progress=progress,
    )
    if not isinstance(guides, Mapping) or not guides:
        raise InputError('Give the guides by name, such as {"mine": guide, "theirs": other}.')
    require_model(model)
    if optional_method(model, "evaluate_otherwise"):
        raise InputError(f"A model of the kind {kind_of(model)} has no guides to compare.")
    kept, first, rows = kept_by(model, documents), next(iter(guides.values())), {}
    config = used = with_defaults(config, model, first, kept)
    anneal = partial(evaluate, model, data=kept[:], config=used.model_copy(update={"refine": 0}))
    if used.estimator == "ais":
        config = config.model_copy(update={"estimator": "is", "temperatures": None})
    annealed, is_predictive = None, False
    for name, guide in guides.items():
        if used.estimator == "ais" and (annealed is None or is_predictive):
            annealed = anneal(guide).per_document
        for steps in sorted({0, config.refine}):
            began = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=LooseWarning):  # it has a column
                scores = evaluate(
                    model, guide, kept[:], config.model_copy(update={"refine": steps})
                )
            row = Row(scores.per_document, time.perf_counter() - began, annealed)
            rows[f"{name}, refined" if steps else name] = row
            is_predictive = "predictive_over" in scores.figures
    table = comparison(rows, is_predictive)
    table.attrs = {"estimator": used.estimator, "particles": used.particles}
    return table


class Row(NamedTuple):
    """A guide's `per_document` table, the seconds that it took, and annealing's table."""

    scores: pd.DataFrame
    seconds: float
    annealed: pd.DataFrame | None = None


def comparison(rows: Mapping[str, Row], is_predictive: bool = False) -> pd.DataFrame:
    """A predictive depends on the guide, so each row then has a log p(x) of its own."""
    first, bounds, table = next(iter(rows.values())).scores, [e.scores for e in rows.values()], []
    for each, seconds, annealed in rows.values():
        log_p = best_log_likelihood([each] if is_predictive else bounds, annealed)
        if annealed is None:
            own, error = each, (each.log_likelihood - first.log_likelihood).sem()
        else:
            own, error = annealed, math.hypot(*annealed.log_likelihood_se) / len(annealed)
        table.append(
            {
                "elbo": each.elbo.mean(),
                "elbo_se": (each.elbo - first.elbo).sem(),
                "kl_to_posterior": (log_p - each.elbo).mean(),
                "log_likelihood": own.log_likelihood.mean(),
                "se": error,
                **({"exact": each.exact.mean()} if "exact" in each else {}),
                "gap": (own.log_likelihood - each.elbo).mean(),
                "ess": each.ess.median(),
                "loose": own.loose.mean(),
                "seconds": seconds,
            }
        )
    return pd.DataFrame(table, index=pd.Index(list(rows), name="guide"))


def best_log_likelihood(bounds: list[pd.DataFrame], annealed: pd.DataFrame | None) -> pd.Series:
    """For each document: the exact log p(x), or else annealing's, or else the highest bound."""
    if "exact" in bounds[0]:
        return bounds[0].exact
    if annealed is not None:
        return annealed.log_likelihood
    # One is chosen for all, since each document's highest would be biased.
    return max((each.log_likelihood for each in bounds), key=pd.Series.mean)
