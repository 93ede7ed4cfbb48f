"""`ppl-models encode`"""

from typing import Any

from ppl_models.cli.opening import open_run, read_for
from ppl_models.data.files import free_path
from ppl_models.errors import counted
from ppl_models.recipes.options import Drawing
from ppl_models.runs.abilities import require_sentences


def run(given: dict[str, Any]) -> dict[str, Any]:
    options, overwrite = Drawing.pick(given), given.get("overwrite", False)
    out, loaded = free_path(given["out"], overwrite), open_run(given)
    model = require_sentences(loaded.model)
    corpus = read_for([loaded], given["data"], given)
    loaded.encode(corpus, out, overwrite=overwrite, **options.model_dump())
    return {
        "documents": len(corpus),
        "sentences": sum(map(model.sentence_count, corpus)),
        "skipped": len(corpus.skipped),
        "out": str(out),
    }


def show(result: dict[str, Any]) -> str:
    counts = (counted(result[f"{noun}s"], noun) for noun in ("document", "sentence"))
    return f"Wrote the posterior of {' and '.join(counts)} to {result['out']}."
