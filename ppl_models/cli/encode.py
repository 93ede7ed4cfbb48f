"""`ppl-models encode`"""

from typing import Any

from ppl_models.cli.opening import open_run, output_of, read_for
from ppl_models.errors import counted
from ppl_models.recipes.options import Drawing
from ppl_models.runs.abilities import require_sentences


def run(given: dict[str, Any]) -> dict[str, Any]:
    options, out, loaded = Drawing.pick(given), output_of(given), open_run(given)
    model = require_sentences(loaded.model)
    corpus = read_for([loaded], given["data"], given)
    loaded.encode(corpus, out.path, overwrite=out.overwrite, **options.model_dump())
    return {
        "documents": len(corpus),
        "sentences": sum(map(model.sentence_count, corpus)),
        "skipped": len(corpus.skipped),
        "out": str(out.path),
    }


def show(result: dict[str, Any]) -> str:
    counts = (counted(result[f"{noun}s"], noun) for noun in ("document", "sentence"))
    return f"Wrote the posterior of {' and '.join(counts)} to {result['out']}."
