"""`ppl-models bleu`"""

from pathlib import Path
from typing import Any

from ppl_models.cli.columns import read_second_file
from ppl_models.cli.printing import table
from ppl_models.data.config import ReadConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.lengths import report_skipped
from ppl_models.data.prepared import part_names
from ppl_models.data.sources import MissingColumn
from ppl_models.errors import InputError
from ppl_models.text.bleu import bleu


def run(given: dict[str, Any]) -> dict[str, Any]:
    reading = ReadConfig.pick(given).model_dump()
    candidates = _candidates(given, reading | {"part": None})
    if part_names(Path(given["references"])):
        reading["part"] = reading["part"] or "test"
    references = Corpus.read(given["references"], **reading)
    for corpus in (candidates, references):
        report_skipped(corpus)
    return {
        **bleu(candidates, references),
        "candidates": len(candidates),
        "references": len(references),
        "skipped": len(candidates.skipped) + len(references.skipped),
    }


def _candidates(given: dict[str, Any], reading: dict[str, Any]) -> Corpus:
    def read(settings: dict[str, Any]) -> Corpus:
        return Corpus.read(given["candidates"], **settings)

    try:
        if "candidate_field" in given:
            return read(reading | {"text_field": given["candidate_field"]})
        return read_second_file(read, reading)
    except MissingColumn as error:
        raise InputError(str(error).replace("--text-field", "--candidate-field")) from error


def show(result: dict[str, Any]) -> str:
    def figures(name: str) -> str:
        if result[f"{name}_2"] is None:
            return "needs two candidates or more"
        return "  ".join(f"{result[f'{name}_{order}']:.3f}" for order in (2, 3, 4))

    counts = {name: f"{result[name]:,}" for name in ("candidates", "references", "skipped")}
    return table({"BLEU-2, 3, 4": figures("bleu"), "self-BLEU": figures("self_bleu"), **counts})
