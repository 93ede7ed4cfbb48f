"""`ppl-models evaluate`"""

from pathlib import Path
from typing import Any

from ppl_models.cli.opening import open_run, read_for
from ppl_models.cli.printing import kl_levels, table
from ppl_models.errors import InputError, counted
from ppl_models.recipes.options import Scoring

_HEADER = b"row,sentences,tokens,"


def run(given: dict[str, Any]) -> dict[str, Any]:
    scoring = Scoring.pick(given).model_dump()
    out = Path(given["out"]) if "out" in given else None
    if out is not None:
        _check_table_path(out)
    ours = open_run(given)
    theirs = open_run(given, "against", "against_guide") if "against" in given else None
    corpus = read_for([each for each in (ours, theirs) if each is not None], given["data"], given)
    evaluation = ours.evaluate(corpus, **scoring)
    result = evaluation.to_dict() | {"skipped_reasons": corpus.skipped_reasons}
    if out is not None:
        evaluation.per_document.to_csv(out, index=False)
    if theirs is not None:
        other = theirs.evaluate(corpus[:], **scoring)
        ratio, low, high = evaluation.against(other)
        result["against"] = {
            "perplexity": other.perplexity,
            "ratio": ratio,
            "interval": [low, high],
        }
    return result


def _check_table_path(out: Path) -> None:
    """Before the work, and so that a slip of the hand cannot replace someone's data."""
    if out.exists():
        with out.open("rb") as file:
            if file.read(len(_HEADER)) not in (b"", _HEADER):
                raise InputError(
                    f"{out} exists, and is not a table of scores. Choose another --out."
                )
    out.parent.mkdir(parents=True, exist_ok=True)


def show(result: dict[str, Any]) -> str:
    n, has_latents = result["documents"], bool(result["kl_global"] or result["kl_local"])
    error = "" if result["perplexity_se"] is None else f" ± {result['perplexity_se']:.2f}"
    method = f" (an upper bound, by {_method(result)})" if has_latents else ""
    rows = {
        "perplexity": f"{result['perplexity']:.2f}{error}{method}",
        "bits per byte": f"{result['bits_per_byte']:.4f}",
        "documents": f"{n:,} ({result['tokens']:,} tokens), {result['skipped']:,} skipped",
        "log p(x)": f"{result['log_likelihood'] / n:.2f} nats a document",
    }
    if has_latents:
        rows["ELBO"] = f"{result['elbo'] / n:.2f} nats a document"
        rows["reconstruction"] = f"{result['reconstruction'] / n:.2f} nats a document"
        rows["KL"] = kl_levels(result["kl_global"] / n, result["kl_local"] / n)
        k = "" if result["pareto_k"] is None else f", Pareto k {result['pareto_k']:.1f}"
        rows["weights"] = (
            f"effective sample size {result['ess']:.1f}{k} (medians); {result['loose']:,} loose"
        )
    if other := result.get("against"):
        low, high = other["interval"]
        rows["against"] = (
            f"{other['ratio']:.3f} times the other run's perplexity of {other['perplexity']:.2f} "
            f"(95% interval {low:.3f} to {high:.3f})"
        )
    return table(rows)


def _method(result: dict[str, Any]) -> str:
    name = "SMC" if result["estimator"] == "smc" else "importance sampling"
    refined = f" after {counted(result['refine'], 'step')} of refinement" * bool(result["refine"])
    return f"{name} with {counted(result['particles'], 'particle')}{refined}"
