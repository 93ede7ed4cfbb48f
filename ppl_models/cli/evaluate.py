"""`ppl-models evaluate`"""

from pathlib import Path
from typing import Any

from ppl_models.cli.printing import kl_levels, table
from ppl_models.data.corpus import Corpus
from ppl_models.data.options import Lengths
from ppl_models.data.prepared import part_names
from ppl_models.errors import InputError
from ppl_models.recipes.guide_lookup import find_guide
from ppl_models.recipes.options import Scoring
from ppl_models.runs.run import Run, load
from ppl_models.runs.store import StoredRun

_HEADER = b"row,sentences,tokens,"


def run(given: dict[str, Any]) -> dict[str, Any]:
    scoring = Scoring.pick(given).model_dump()
    out = Path(given["out"]) if "out" in given else None
    if out is not None:
        _check_table_path(out)
    ours = _load(given, "run", "guide")
    theirs = _load(given, "against", "against_guide") if "against" in given else None
    corpus = _read(given, [each for each in (ours, theirs) if each is not None])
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


def _load(given: dict[str, Any], run: str, guide: str) -> Run:
    about = StoredRun(given[run]).index["guide"]
    if about and about["custom"] and guide not in given:
        raise InputError(
            f"{given[run]} has the custom guide {about['name']}, whose code a run does not keep. "
            f"Pass --{guide.replace('_', '-')} FILE.py:{about['name']}."
        )
    guide_class = find_guide(given[guide]) if guide in given else None
    return load(given[run], guide=guide_class, device=given.get("device", "auto"))


def _check_table_path(out: Path) -> None:
    """Before the work, and so that a slip of the hand cannot replace someone's data."""
    if out.exists():
        with out.open("rb") as file:
            if file.read(len(_HEADER)) not in (b"", _HEADER):
                raise InputError(
                    f"{out} exists, and is not a table of scores. Choose another --out."
                )
    out.parent.mkdir(parents=True, exist_ok=True)


def _read(given: dict[str, Any], runs: list[Run]) -> Corpus:
    """The documents that every run keeps. Columns default to those that the runs trained on."""
    defaults: dict[str, Any] = {"part": "test"} if part_names(Path(given["data"])) else {}
    for each in reversed(runs):
        trained = each.settings.get("reading", {})
        defaults |= {
            name: trained[name] for name in ("text_field", "title_field") if trained.get(name)
        }
    corpus = runs[0].recipe.read(given["data"], defaults | given)
    corpus = runs[0].model.fitting(corpus, Lengths.pick(given))
    for other in runs[1:]:
        corpus = other.model.fitting(corpus)
    return corpus.head(given.get("limit", len(corpus)))


def show(result: dict[str, Any]) -> str:
    n, has_latents = result["documents"], bool(result["kl_global"] or result["kl_local"])
    method = f" (an upper bound, from {result['particles']} particles)" if has_latents else ""
    rows = {
        "perplexity": f"{result['perplexity']:.2f}{method}",
        "bits per byte": f"{result['bits_per_byte']:.4f}",
        "documents": f"{n:,} ({result['tokens']:,} tokens), {result['skipped']:,} skipped",
        "log p(x)": f"{result['log_likelihood'] / n:.2f} nats a document",
    }
    if has_latents:
        rows["ELBO"] = f"{result['elbo'] / n:.2f} nats a document"
        rows["reconstruction"] = f"{result['reconstruction'] / n:.2f} nats a document"
        rows["KL"] = kl_levels(result["kl_global"] / n, result["kl_local"] / n)
    if other := result.get("against"):
        low, high = other["interval"]
        rows["against"] = (
            f"{other['ratio']:.3f} times the other run's perplexity of {other['perplexity']:.2f} "
            f"(95% interval {low:.3f} to {high:.3f})"
        )
    return table(rows)
