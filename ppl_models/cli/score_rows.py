"""What `evaluate` prints, for each thing that a model can be measured by."""

from typing import Any

from ppl_models.cli.printing import kl_levels
from ppl_models.errors import counted

Result = dict[str, Any]
_IMPUTATION = {
    "accuracy": ("accuracy", ".2%"),
    "masked_accuracy": ("on masked tokens", ".2%"),
    "bleu": ("BLEU", ".2f"),
    "masked_bleu": ("Masked BLEU", ".2f"),
}


def score_rows(result: Result) -> dict[str, str]:
    kinds = {"perplexity": _perplexity, "density": _density, "imputation": _imputation}
    return kinds[result["measures"]](result)


def _perplexity(result: Result) -> dict[str, str]:
    n, has_latents = result["documents"], bool(result["kl_global"] or result["kl_local"])
    error = "" if result["perplexity_se"] is None else f" ± {result['perplexity_se']:.2f}"
    method = f" (an upper bound, by {_method(result)})" if has_latents else ""
    rows = {
        "perplexity": f"{result['perplexity']:.2f}{error}{method}",
        "bits per byte": f"{result['bits_per_byte']:.4f}",
        "documents": f"{n:,} ({result['tokens']:,} tokens), {result['skipped']:,} skipped",
        "log p(x)": f"{result['log_likelihood'] / n:.2f} nats a document",
        **(_bounds(result, "document") if has_latents else {}),
    }
    if other := result.get("against"):
        rows["against"] = (
            f"{other['ratio']:.3f} times the other run's perplexity of {other['perplexity']:.2f} "
            f"({_interval(other['interval'], '.3f')})"
        )
    return rows


def _density(result: Result) -> dict[str, str]:
    n = result["documents"]
    rows = {
        "log p(x)": f"{result['log_likelihood'] / n:.2f} nats a vector "
        f"(a lower bound, by {_method(result)})",
        "vectors": f"{n:,}",
        **_bounds(result, "vector"),
        "GMVAE": _health(result),
    }
    if other := result.get("against"):
        rows["against"] = (
            f"{other['difference']:+.2f} nats a vector from the other run's log p(x) "
            f"({_interval(other['interval'], '+.2f')})"
        )
    return rows


def _imputation(result: Result) -> dict[str, str]:
    rows = {}
    for name, (label, style) in _IMPUTATION.items():
        rows[label] = "none: no hole" if result[name] is None else f"{result[name]:{style}}"
        if other := result.get("against", {}).get(name):
            interval = _interval(other["interval"], f"+{style}")
            rows[label] += f", {other['difference']:+{style}} against the other run ({interval})"
    rows["copying the input"] = f"{result['copy_accuracy']:.2%} of all tokens"
    rows["documents"] = (
        f"{result['documents']:,} ({result['tokens']:,} tokens, {result['masked']:,} masked by "
        f"{result['masking']}), {result['skipped']:,} skipped"
    )
    return rows | ({} if result["components"] is None else {"GMVAE": _health(result)})


def _bounds(result: Result, noun: str) -> dict[str, str]:
    n = result["documents"]
    k = "" if result["pareto_k"] is None else f", Pareto k {result['pareto_k']:.1f}"
    return {
        "ELBO": f"{result['elbo'] / n:.2f} nats a {noun}",
        "reconstruction": f"{result['reconstruction'] / n:.2f} nats a {noun}",
        "KL": kl_levels(result, n, noun),
        "weights": f"effective sample size {result['ess']:.1f}{k} (medians); "
        f"{result['loose']:,} loose",
    }


def _health(result: Result) -> str:
    share = result["explained_variance"]
    explains = "" if share is None else f"explains {share:.1%} of the variance, and "
    components = counted(result["components"], "component")
    return f"{explains}uses {result['components_in_use']} of {components}"


def _interval(ends: list[float], style: str) -> str:
    low, high = ends
    return f"95% interval {low:{style}} to {high:{style}}"


def _method(result: Result) -> str:
    name = "SMC" if result["estimator"] == "smc" else "importance sampling"
    refined = f" after {counted(result['refine'], 'step')} of refinement" * bool(result["refine"])
    return f"{name} with {counted(result['particles'], 'particle')}{refined}"
