"""Score a pair on data: each document's bounds on log p(x), and their sums."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models import processes
from ppl_models.data.corpus import sources_of
from ppl_models.data.items import digest_of
from ppl_models.data.seen import has_trained_on, trained_on
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted, warn
from ppl_models.infer.check.guide import require_valid
from ppl_models.infer.conditioning import conditioning_sites
from ppl_models.infer.config import EstimatorConfig
from ppl_models.infer.estimators import (
    Estimate,
    annealed_at_once,
    first_pass,
    resolved,
    run_estimator,
)
from ppl_models.infer.families import family_among
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.precision import remembering
from ppl_models.infer.structure import sampled_latents, structure_of
from ppl_models.progress import progress_bar
from ppl_models.protocol import Model, kl_names_of, optional_method
from ppl_models.run.comparable import hashed
from ppl_models.run.config import EvalConfig, settings_of
from ppl_models.run.documents import counts_tokens, kept_by
from ppl_models.run.groups import independent_groups, require_documents_apart, require_plate_of
from ppl_models.run.intervals import perplexity_error
from ppl_models.run.scores import TOLERATED, LooseWarning, Scores, joined_estimates
from ppl_models.seeding import derive_seed, seeded


def measure_of(model: Model) -> str:
    """What `evaluate` gives. Runs compare only if this is the same."""
    if optional_method(model, "evaluate_otherwise"):
        return settings_of(model).evaluation.__name__
    return "perplexity" if counts_tokens(model) else "density"


def conditions(model: Model, guide: Any, kept: Any, config: Any) -> dict[str, Any]:
    """What two evaluations must share if their scores are to compare. It scores nothing."""
    found: dict[str, Any]
    if isinstance(kept, Vectors):
        found = {"vectors": kept.fingerprint()}
    else:
        digests = np.fromiter(map(digest_of, kept), np.int64)
        found = {"documents": hashed(digests.tobytes(), sources_of(kept).numbers.tobytes())}
    if token_count := optional_method(model, "token_count"):
        found["token counts"] = hashed(repr([int(token_count(each)) for each in kept]).encode())
    if comparison_conditions := optional_method(model, "comparison_conditions"):
        found |= comparison_conditions(kept, config)
    if not optional_method(model, "evaluate_otherwise"):
        config = with_defaults(config, model, guide, kept)
        with evaluating(model, guide, 0):
            first = collated(model, kept[:1], device_of(model, guide))
            found["given"] = ", ".join(conditioning_sites(model, first))
    # Without a guide the likelihood is exact.
    return found | (
        {} if guide is None else config.model_dump(include={*EstimatorConfig.model_fields})
    )


def with_defaults(config: Any, model: Model, guide: Any, kept: Any) -> Any:
    """The settings, with the estimator and the particles that will be used."""
    with evaluating(model, guide, 0):
        return resolved(config, model, guide, collated(model, kept[:1], device_of(model, guide)))


def documents_trained_on(model: Model, kept: Any) -> int:
    """How many of these documents the model has trained on, in whole or in part."""
    if not trained_on(model):
        return 0
    by_piece = [int(has_trained_on(model, each)) for each in kept]
    return int(np.count_nonzero(sources_of(kept).total(by_piece)))


def warn_if_trained_on(model: Model, kept: Any, consequence: str) -> int:
    """Returns how many of these documents the model has trained on."""
    if count := documents_trained_on(model, kept):
        warn(
            f"The run trained on {count:,} of these {counted(sources_of(kept).count, 'document')}, "
            f"so {consequence} than it would be on new text."
        )
    return count


@remembering()
def evaluate(model: Model, guide: Any, data: Any, config: Any) -> Any:
    if evaluate_otherwise := optional_method(model, "evaluate_otherwise"):
        return evaluate_otherwise(data, config)
    kept = kept_by(model, data)
    first = collated(model, kept[:1], device_of(model, guide))
    sampled_latents(model, guide, first)
    with evaluating(model, guide, 0):
        structure = structure_of(model, first)
        require_documents_apart(model, guide, kept, structure)
    config = with_defaults(config, model, guide, kept)
    shared = conditions(model, guide, kept, config)
    processes.require_alike(
        lambda: {
            **config.model_dump(exclude={"progress"}),
            "the data's hash": hashed(repr(shared).encode())[:16],
        }
    )
    is_text = counts_tokens(model)
    seen = warn_if_trained_on(
        model, kept, "the perplexity is lower" if is_text else "the likelihood is higher"
    )
    table = _sizes(model, kept).join(_estimates(model, guide, kept, config))
    kl = {name[3:]: float(table[name].sum()) for name in table if name.startswith("kl_")}
    names = kl_names_of(model, kl)
    table = table.rename(columns={f"kl_{site}": name for site, name in names.items()})
    figures: dict[str, Any] = {names[site]: value for site, value in kl.items()}
    sources = sources_of(kept)
    if is_text:
        table["perplexity"] = _checked_perplexities(table)
        figures |= _perplexity(sources.table(table[["log_likelihood", "tokens"]]))
    if given := ", ".join(filter(None, (shared["given"], shared.get("fields")))):
        figures["given"] = given
    if of_corpus := [structure.sites[name].family for name in structure.names("latent", "corpus")]:
        figures["predictive_over"] = ", ".join(dict.fromkeys(of_corpus))
    if more_scores := optional_method(model, "more_scores"):
        with evaluating(model, guide, config.seed):
            figures |= more_scores(guide, kept, table, config.seed)
    pieces, table = table, joined_estimates(sources, table)
    if is_text:
        table["perplexity"] = _perplexities(table)
    noun = "vector" if isinstance(kept, Vectors) else "document"
    ess, k = table.ess.median(), table.pareto_k.dropna().median()
    error = math.hypot(*table.get("log_likelihood_se", [math.nan]))
    has_steps = structure.step_mask is not None and bool(structure.names("latent", "step"))
    _warn_if_loose(table, pieces, config, noun, smc_may_help=has_steps)
    return Scores(
        documents=len(table),
        skipped=len(kept.skipped),
        trained_on=seen,
        log_likelihood=float(table.log_likelihood.sum()),
        log_likelihood_se=None if math.isnan(error) else error,
        elbo=float(table.elbo.sum()),
        reconstruction=float(table.reconstruction.sum()),
        kl=kl,
        observed={
            name[9:]: float(table[name].sum()) for name in table if name.startswith("log_prob_")
        },
        ess=float(ess),
        pareto_k=None if math.isnan(k) else float(k),
        loose=int(table.loose.sum()),
        **config.model_dump(exclude={"progress"}),
        figures=figures,
        per_document=table,
        per_piece=pieces,
        conditions=shared,
        noun=noun,
    )


def _sizes(model: Model, kept: Any) -> pd.DataFrame:
    table = pd.DataFrame({"row": range(len(kept)) if isinstance(kept, Vectors) else kept.rows})
    if token_count := optional_method(model, "token_count"):
        if sentence_count := optional_method(model, "sentence_count"):
            table["sentences"] = [*map(sentence_count, kept)]
        table["tokens"] = [int(token_count(each)) for each in kept]
    return table


def _estimates(model: Any, guide: Any, kept: Any, config: EvalConfig) -> pd.DataFrame:
    """A row for each document. One that is scored alone has a seed of its own, so that no other
    document can change its score."""
    device = device_of(model, guide)
    with evaluating(model, guide, 0):
        groups = _groups(model, guide, kept, config)
    by_place = optional_method(model, "scoring_groups") is not None

    def score(places: Any) -> pd.DataFrame:
        key = int(places[0]) if by_place else digest_of(kept[places[0]])
        with seeded(derive_seed(config.seed, key), device):
            pair, batch = (model, guide), collated(model, kept.take(places), device)
            quick = first_pass(*pair, batch, config, vectorized) if len(places) > 1 else None
            table = _table(quick or run_estimator(*pair, batch, config, vectorized), places)
            if quick and (again := table.index[table.loose].tolist()):
                batch = collated(model, kept.take(again), device)
                table.loc[again] = _table(run_estimator(*pair, batch, config, vectorized), again)
        bar.update(len(places))
        return table

    total = sum(map(len, groups[processes.own_share()]))
    with evaluating(model, guide, None):
        example = kept.take(max(groups, key=len)[:2])
        vectorized = require_valid(model, guide, collated(model, example, device))
        with progress_bar(
            total=total, desc="scoring", unit="doc", disable=not config.progress
        ) as bar:
            return _by_family(pd.concat(processes.shared_map(score, groups)).sort_index())


def _table(found: Estimate, places: Sequence[int]) -> pd.DataFrame:
    require_plate_of(len(places), len(found.elbo))
    columns = {
        "log_likelihood": found.log_likelihood,
        **({"log_likelihood_se": found.se} if found.estimator == "ais" else {}),
        "elbo": found.elbo,
        "reconstruction": found.elbo + sum(found.kl.values()),
        **{f"kl_{site}": each for site, each in found.kl.items()},
        **{f"log_prob_{site}": each for site, each in found.observed.items()},
        "ess": found.ess,
        "pareto_k": found.pareto_k,
        "loose": found.loose,
    }
    return pd.DataFrame(columns, index=list(places))


def _groups(model: Model, guide: Any, kept: Any, config: EvalConfig) -> Sequence[Sequence[int]]:
    """The places of the documents that are scored together."""
    if scoring_groups := optional_method(model, "scoring_groups"):
        return scoring_groups(kept)
    if guide is not None and config.estimator == "ais" and len(kept) > 1:
        first = collated(model, kept[:1], device_of(model, guide))
        if (most := annealed_at_once(model, guide, first)) > 1:
            return list(independent_groups(model, guide, kept, most))
    return [[at] for at in range(len(kept))]


def _by_family(table: pd.DataFrame) -> pd.DataFrame:
    """A document with one step has its KL under that step's name, and one may lack a site."""
    kls = [name for name in table if name.startswith("kl_")]
    is_there = table[kls].notna()
    table[kls] = table[kls].fillna(0).where(table.elbo.notna(), axis=0)
    for name in kls:
        family = family_among({*kls} - {name}, name)
        if not (is_there[family] & is_there[name]).any() and family != name:
            table[family] += table.pop(name)
    return table


def _perplexities(table: pd.DataFrame) -> pd.Series:
    return np.exp(-table.log_likelihood / table.tokens.where(table.tokens > 0))


def _checked_perplexities(table: pd.DataFrame) -> pd.Series:
    worst = table[["elbo", "log_likelihood"]].min(axis=1, skipna=False) / table.tokens.clip(lower=1)
    diverged = table[~(-worst < math.log(sys.float_info.max))]
    if len(diverged):
        row, elbo = diverged.row.iloc[0], diverged.elbo.iloc[0]
        raise FloatingPointError(
            f"The ELBO of the document in row {row} is {elbo:.3g}: the model has diverged."
        )
    return _perplexities(table)


def _perplexity(table: pd.DataFrame) -> dict[str, Any]:
    """The figures that token counts give, from a row for each whole document."""
    if not (tokens := int(table.tokens.sum())):
        raise InputError("These documents have no tokens, so they have no perplexity.")
    return {
        "perplexity": math.exp(-table.log_likelihood.sum() / tokens),
        "perplexity_se": perplexity_error(table.log_likelihood.to_numpy(), table.tokens.to_numpy()),
        "tokens": tokens,
    }


def _warn_if_loose(
    table: pd.DataFrame, pieces: pd.DataFrame, config: EvalConfig, noun: str, smc_may_help: bool
) -> None:
    # One of annealing's loose estimates is too low by a nat or two, and another's by many.
    is_annealed = config.estimator == "ais"
    if pieces.loose.mean() <= (TOLERATED if is_annealed else 0):
        return
    ess, k = table.ess.median(), table.pareto_k.dropna().median()
    untried = {
        "more temperatures": is_annealed,
        "the estimator ais": not is_annealed,
        "the estimator smc": smc_may_help and config.estimator == "is",
        "the option refine": not (config.refine or is_annealed),
    }
    warn(
        f"The estimate of log p(x) is loose for {table.loose.sum():,} of "
        f"{counted(len(table), noun)}: the median effective sample size is {ess:.1f} of "
        f"{config.particles}"
        + ("" if math.isnan(k) else f", and the median Pareto k {k:.1f}")
        + ". It is still a lower bound. To tighten it, try "
        + ", or ".join(["more particles", *filter(untried.get, untried)])
        + ".",
        LooseWarning,
    )
