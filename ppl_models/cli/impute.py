"""`ppl-models impute`"""

from itertools import groupby
from pathlib import Path
from typing import Any

from ppl_models.cli.opening import open_run, read_whole
from ppl_models.cli.printing import printable
from ppl_models.data.table_writing import check_writable, write_records
from ppl_models.errors import counted
from ppl_models.recipes.options import Imputing
from ppl_models.runs.abilities import Imputes, require


def run(given: dict[str, Any]) -> dict[str, Any]:
    options = Imputing.pick(given)
    loaded = open_run(given)
    require(loaded.model, Imputes)
    corpus, reading = read_whole([loaded], given["data"], given)
    corpus = corpus.head(given.get("limit", len(corpus)))
    out = Path(given["out"]).expanduser() if "out" in given else None
    if out is not None:
        columns = [*{name: None for document in corpus for name in document.fields}]
        check_writable(out, given.get("overwrite", False), columns, corpus.texts)
    filled = loaded.impute(corpus, **options.model_dump(exclude_unset=True))
    if out is not None:
        text_field, by_row = reading.get("text_field", "text"), {d.row: d for d in corpus}
        records = [{text_field: each.text, **by_row[each.row].fields} for each in filled]
        write_records(out, records, text_field)
    return {
        "texts": [each.text for each in filled],
        "rows": [each.row for each in filled],
        "templates": [each.template for each in filled],
        "alternatives": [each.alternatives for each in filled],
        "skipped": len(corpus.skipped),
        "seed": options.seed,
        "out": None if out is None else str(out),
    }


def show(result: dict[str, Any]) -> str:
    if result["out"] is not None:
        return f"Wrote {counted(len(result['texts']), 'text')} to {result['out']}."
    blocks = []
    columns = (result[name] for name in ("rows", "templates", "texts", "alternatives"))
    for (row, template), samples in groupby(zip(*columns, strict=True), lambda each: each[:2]):
        lines = [f"[row {row}] {template}"]
        for *_, text, alternatives in samples:
            lines.append(f"  {text}")
            lines += [
                f"    {number}: " + ", ".join(f"{word} {share:.1%}" for word, share in words)
                for number, words in enumerate(alternatives, 1)
                if words
            ]
        blocks.append(printable("\n".join(lines)))
    return "\n\n".join(blocks)
