"""`ppl-models impute`"""

from itertools import groupby
from pathlib import Path
from typing import Any

from ppl_models.cli.opening import open_run, output_of, read_whole
from ppl_models.cli.printing import printable
from ppl_models.data.config import ReadConfig
from ppl_models.data.table_writing import TableCopy
from ppl_models.errors import InputError, counted
from ppl_models.models.norbert.config import ImputeConfig
from ppl_models.protocol import kind_of, offered


def run(given: dict[str, Any]) -> dict[str, Any]:
    options = ImputeConfig.pick(given)
    out, loaded = output_of(given) if "out" in given else None, open_run(given)
    if not offered(loaded.model, "impute"):  # before the data is read
        raise InputError(f"A model of the kind {kind_of(loaded.model)} cannot fill masks.")
    corpus, reading = read_whole([loaded], given["data"], given | {"title_field": None})
    corpus = corpus.head(given.get("limit", len(corpus)))
    copy = None
    if out is not None:
        copy = TableCopy(out, Path(given["data"]).expanduser(), ReadConfig.pick(reading), corpus)
    filled = loaded.impute(corpus, **options.model_dump(exclude_unset=True))
    if copy is not None:
        copy.write([each.row for each in filled], [each.text for each in filled])
    return {
        "texts": [each.text for each in filled],
        "rows": [each.row for each in filled],
        "templates": [each.template for each in filled],
        "alternatives": [each.alternatives for each in filled],
        "skipped": len(corpus.skipped),
        "seed": options.seed,
        "out": None if copy is None else str(copy.path),
    }


def show(result: dict[str, Any]) -> str:
    wrote = f"Wrote {counted(len(result['texts']), 'text')} to {result['out']}."
    if result["out"] is not None and not any(words for e in result["alternatives"] for words in e):
        return wrote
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
    return "\n\n".join(blocks + [wrote] * (result["out"] is not None))
