"""`ppl-models evaluate`"""

from collections import Counter
from pathlib import Path
from typing import Any

from ppl_models import processes
from ppl_models.cli.opening import open_run, read_for
from ppl_models.cli.printing import table
from ppl_models.cli.score_rows import score_rows
from ppl_models.errors import InputError
from ppl_models.recipes.options import SCORING_FLAGS

_HEADERS = (b"row,sentences,tokens,", b"row,log_likelihood,elbo,", b"row,tokens,correct,")


def run(given: dict[str, Any]) -> dict[str, Any]:
    out = Path(given["out"]) if "out" in given else None
    if out is not None:
        _check_table_path(out)
    ours = open_run(given)
    scoring = {name: given[name] for name in SCORING_FLAGS if name in given}
    ours.recipe.scoring.parse(scoring)  # before the data is read
    theirs = open_run(given, "against", "against_guide") if "against" in given else None
    if theirs is not None and theirs.recipe.measures != ours.recipe.measures:
        raise InputError(f"Runs of {ours.model.kind} and {theirs.model.kind} do not compare.")
    data = read_for([each for each in (ours, theirs) if each is not None], given["data"], given)
    evaluation = ours.evaluate(data, **scoring)
    result = evaluation.to_dict() | {
        "skipped_reasons": dict(Counter(skip.reason for skip in data.skipped))
    }
    if out is not None:
        processes.by_first(lambda: evaluation.per_document.to_csv(out, index=False))
    if theirs is not None:
        result["against"] = evaluation.versus(theirs.evaluate(data[:], **scoring))
    return result | {"measures": ours.recipe.measures}


def _check_table_path(out: Path) -> None:
    """Before the work, and so that a slip of the hand cannot replace someone's data."""
    if out.exists():
        with out.open("rb") as file:
            if (start := file.read(64)) and not start.startswith(_HEADERS):
                raise InputError(
                    f"{out} exists, and is not a table of scores. Choose another --out."
                )
    out.parent.mkdir(parents=True, exist_ok=True)


def show(result: dict[str, Any]) -> str:
    return table(score_rows(result))
