"""`ppl-models evaluate`"""

from collections import Counter
from typing import Any

from ppl_models import processes
from ppl_models.cli.opening import open_run, output_of, read_for
from ppl_models.cli.parser import SCORING_FLAGS
from ppl_models.cli.printing import table
from ppl_models.errors import InputError
from ppl_models.protocol import kind_of
from ppl_models.run.comparable import about_the_other_run, require_same_conditions
from ppl_models.run.config import settings_of
from ppl_models.run.documents import kept_by
from ppl_models.run.evaluate import conditions, measure_of


def run(given: dict[str, Any]) -> dict[str, Any]:
    if "overwrite" in given and "out" not in given:
        raise InputError("--overwrite goes with --out.")
    out, ours = output_of(given) if "out" in given else None, open_run(given)
    scoring = {name: given[name] for name in SCORING_FLAGS if name in given}
    options = settings_of(ours.model).evaluation.parse(scoring)  # before the data is read
    theirs = open_run(given, "against") if "against" in given else None
    if theirs is not None and measure_of(theirs.model) != measure_of(ours.model):
        raise InputError(
            f"Runs of {kind_of(ours.model)} and {kind_of(theirs.model)} do not compare."
        )
    data = read_for([each for each in (ours, theirs) if each is not None], given["data"], given)
    if theirs is not None:
        both = [(r.model, r.guide, kept_by(r.model, data[:])) for r in (ours, theirs)]
        shared = [conditions(*each, options) for each in both]
        if len({each.get("estimator") for each in shared} - {None}) > 1:
            scoring["estimator"] = "is"  # their defaults differ, and every model takes this one
            options = options.model_copy(update={"estimator": "is"})
            shared = [conditions(*each, options) for each in both]
        require_same_conditions(*shared)
    evaluation = ours.evaluate(data, **scoring)
    result = evaluation.to_dict() | {
        "skipped_reasons": dict(Counter(skip.reason for skip in data.skipped))
    }

    def write() -> None:
        if out is not None:
            with out.writing() as partial:
                evaluation.per_document.to_csv(partial, index=False)

    processes.by_first(write)
    if theirs is not None:
        with about_the_other_run(given["against"]):
            result["against"] = evaluation.versus(theirs.evaluate(data[:], **scoring))
    return result | {
        "measures": evaluation.measures,
        "_rows": evaluation.rows(result.get("against")),
    }


def show(result: dict[str, Any]) -> str:
    return table(result["_rows"])
