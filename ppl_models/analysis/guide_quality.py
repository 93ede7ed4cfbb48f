"""Is the guide good? The gap between the ELBO and log p(x), split as by Cremer et al. (2018)."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from ppl_models.analysis.sampling import Mean
from ppl_models.data.corpus import sources_of
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted
from ppl_models.infer.refine import NothingToRefine
from ppl_models.protocol import kind_of, require_guide
from ppl_models.run.compare import best_log_likelihood
from ppl_models.run.config import EvalConfig
from ppl_models.run.documents import kept_by
from ppl_models.run.evaluate import with_defaults
from ppl_models.run.run import Run
from ppl_models.run.scores import TOLERATED, LooseWarning
from ppl_models.run.views import Shown

_SMALL = 0.5  # nats
_SOURCES = {"exact": "exact", "ais": "by annealing", "is": "the best bound by importance sampling"}


@dataclass(frozen=True, repr=False)
class GuideQuality(Shown):
    """In nats a document. `gap` is the sum of the other two.

    kl_to_posterior: the same as `gap`. `elbo_se` is its standard error, paired by document.
    amortisation: what refining each document's own parameters adds to the ELBO.
    approximation: what is left from there to the best estimate of log p(x). Both are None if no
        latent has all real numbers as its support, since refinement then has nothing to move.
    per_document: `elbo`, `log_likelihood`, `ess`, `pareto_k` and `loose`, each also as `refined_`.
        They are from the guide's own draws. `kl_to_posterior` is from the best estimate.
    estimator: of that log p(x): "exact", "ais" or "is".
    """

    gap: Mean
    amortisation: Mean | None
    approximation: Mean | None
    particles: int
    noun: str  # "document", or "vector"
    per_document: pd.DataFrame
    estimator: str
    is_loose: bool  # whether that estimate is probably too low

    title = "Is the guide good?"

    @property
    def kl_to_posterior(self) -> Mean:
        return self.gap

    @property
    def elbo_se(self) -> float:
        return self.gap.se

    @property
    def verdict(self) -> str:
        at_least = "at least " if self.is_loose else ""
        opening = f"The ELBO is {at_least}{self.gap.value:z.1f} nats a {self.noun} below log p(x)."
        if self.gap.value < _SMALL:
            return f"{opening} There is little to gain."
        if self.amortisation is None or self.approximation is None:
            return f"{opening} Its latents cannot be refined, so the gap is not split."
        if self.amortisation.value > self.approximation.value:
            return f"{opening} Most of that is amortisation: fit the guide to the frozen model."
        return f"{opening} Most of that remains after refinement: try a richer family of guides."

    def figures(self) -> dict[str, str]:
        table = self.per_document

        def medians(name: str) -> str:
            return f"{table[name].median():.1f}; refined, {table[f'refined_{name}'].median():.1f}"

        rows = {
            "KL to the posterior": f"{self.gap} nats, over {counted(len(table), self.noun)}",
            "log p(x)": _SOURCES[self.estimator],
            "amortisation": str(self.amortisation or "not measured"),
            "approximation": str(self.approximation or "not measured"),
            f"median effective sample size of {self.particles}": medians("ess"),
        }
        return rows | ({"median Pareto k": medians("pareto_k")} if table.pareto_k.count() else {})


def guide_quality(
    run: Run,
    texts: Any,
    *,
    particles: int = 32,
    estimator: Literal["ais", "is"] | None = None,
    refine: int = 20,
    seed: int = 0,
    progress: bool = True,
) -> GuideQuality:
    """Is the guide good? The gap from the ELBO to log p(x), and how much of it is amortisation.

    The decoder reads each text about 2 * (particles + refine) times, so give it a few.

    Args:
        run: Of any model with a guide.
        texts: A corpus, or whatever else the model takes as data.
        particles: The guide's draws for each document, before and after refinement.
        estimator: Of log p(x), which is estimated once. The default is that of `Run.evaluate`.
        refine: The steps for which the guide is fitted to each document.
        seed: Of every random draw.
        progress: Whether to show a progress bar.

    Returns:
        The `kl_to_posterior` or `gap`, its two parts, and a `verdict` in words.

    Examples:
        >>> len(ppl.analysis.guide_quality(run, corpus[:2], particles=2, refine=1).per_document)
        2
    """
    if run.guide is None and not run.lacks_its_guide:
        raise InputError(f"A model of the kind {kind_of(run.model)} has no guide to judge.")
    require_guide(run.guide)
    documents = kept_by(run.model, texts)[:]
    if sources_of(documents).count < 2 or refine < 1:
        raise InputError("This takes 2 documents or more, and refine is 1 or more.")
    config = with_defaults(
        EvalConfig.parse({"estimator": estimator}), run.model, run.guide, documents
    )
    shared: dict[str, Any] = {"seed": seed, "progress": progress}
    options: dict[str, Any] = shared | {"particles": particles, "estimator": "is"}
    annealed = None
    with warnings.catch_warnings(action="ignore", category=LooseWarning):  # it has a column
        plain = refined = run.evaluate(documents, **options).per_document
        with suppress(NothingToRefine):
            refined = run.evaluate(documents, refine=refine, **options).per_document
        if config.estimator == "ais" and "exact" not in plain:
            annealed = run.evaluate(documents, estimator="ais", **shared)
    columns = ["elbo", "log_likelihood", "ess", "pareto_k", "loose"]
    table = plain.filter(["row", "exact", *columns]).join(refined[columns].add_prefix("refined_"))
    log_p = best_log_likelihood([plain, refined], annealed and annealed.per_document)
    table["kl_to_posterior"] = log_p - table.elbo
    is_loose = (
        refined.loose.any() if annealed is None else annealed.per_piece.loose.mean() > TOLERATED
    )
    return GuideQuality(
        gap=Mean.of(table.kl_to_posterior),
        amortisation=None if refined is plain else Mean.of(table.refined_elbo - table.elbo),
        approximation=None if refined is plain else Mean.of(log_p - table.refined_elbo),
        particles=particles,
        noun="vector" if isinstance(documents, Vectors) else "document",
        per_document=table,
        estimator="exact" if "exact" in table else "is" if annealed is None else "ais",
        is_loose="exact" not in table and bool(is_loose),
    )
