"""`ppl-models encode`"""

from typing import Any

from ppl_models.cli.opening import open_run, output_of, read_for
from ppl_models.errors import counted
from ppl_models.protocol import optional_method
from ppl_models.run.config import SamplingConfig


def run(given: dict[str, Any]) -> dict[str, Any]:
    options, out, loaded = SamplingConfig.pick(given), output_of(given), open_run(given)
    corpus = read_for([loaded], given["data"], given)
    loaded.encode(corpus, out.path, overwrite=out.overwrite, **options.model_dump())
    count = optional_method(loaded.model, "sentence_count")
    return {
        "documents": corpus.source_count,
        **({} if count is None else {"sentences": sum(map(count, corpus))}),
        "skipped": len(corpus.skipped),
        "out": str(out.path),
    }


def show(result: dict[str, Any]) -> str:
    counts = (
        counted(result[f"{noun}s"], noun)
        for noun in ("document", "sentence")
        if f"{noun}s" in result
    )
    return f"Wrote the posterior of {' and '.join(counts)} to {result['out']}."
