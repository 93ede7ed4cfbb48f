"""`ppl-models analyze`"""

from typing import Any

from ppl_models.analysis import report
from ppl_models.cli.opening import open_run, read_for
from ppl_models.cli.printing import verdicts
from ppl_models.data.files import free_path
from ppl_models.recipes.options import Reporting
from ppl_models.runs.abilities import ModelsVectors

_DOCUMENTS, _VECTORS = 200, 20_000


def run(given: dict[str, Any]) -> dict[str, Any]:
    options, overwrite = Reporting.pick(given), given.get("overwrite", False)
    out, loaded = free_path(given["out"], overwrite), open_run(given)
    lm = open_run(given, "lm", "no guide", needs_guide=False) if "lm" in given else None
    of_vectors = isinstance(loaded.model, ModelsVectors)
    most = _VECTORS if of_vectors else _DOCUMENTS
    data = read_for([loaded], given["data"], {"limit": most, **given})
    if "limit" not in given and len(data) == most:
        print(f"Using the first {most:,} {'vectors' if of_vectors else 'documents'}. See --limit.")
    found = report(loaded, data, out, lm=lm, overwrite=overwrite, **options.model_dump())
    return {"verdicts": found, "documents": len(data), "out": str(out)}


def show(result: dict[str, Any]) -> str:
    return f"{verdicts(result['verdicts'])}\n\nWrote {result['out']}."
