"""`ppl-models prepare`"""

import warnings
from pathlib import Path
from typing import Any

from ppl_models.cli.printing import table
from ppl_models.data.corpus import Corpus
from ppl_models.data.options import Lengths, Reading
from ppl_models.data.prepared import is_prepared, part_names, write_prepared
from ppl_models.data.tokenizer import Tokenizer, report_skipped
from ppl_models.errors import InputError
from ppl_models.models.options import DecoderOptions
from ppl_models.nets.pretrained import context_length, load_description


def run(given: dict[str, Any]) -> dict[str, Any]:
    out = Path(given["out"]) if "out" in given else None
    if out is not None and out.exists() and not (given.get("overwrite") and is_prepared(out)):
        advice = "Pass --overwrite to replace it." if is_prepared(out) else "Choose another --out."
        raise InputError(f"{out} exists already. {advice}")
    lengths = Lengths.pick(given)
    read = Corpus.read(given["data"], **Reading.pick(given).model_dump())
    config, backend = load_description(DecoderOptions.pick(given).decoder)
    tokenizer = Tokenizer(backend, context_length(config))
    kept = tokenizer.fitting(read, titles=read.has_titles, lengths=lengths)
    report_skipped(kept)
    parts = _parts(kept, given)
    if out is not None:
        write_prepared(out, parts, kept.skipped, tokenizer.fingerprint)
    encodings = [tokenizer.encoding(document) for document in kept]
    return {
        "documents": len(kept),
        "sentences": sum(len(encoding.token_breaks) + 1 for encoding in encodings),
        "tokens": sum(len(encoding.tokens) + 1 for encoding in encodings),
        "skipped": len(kept.skipped),
        "skipped_reasons": kept.skipped_reasons,
        "parts": {name: len(part) for name, part in parts.items()},
        "fingerprint": read.fingerprint,
    }


def _parts(kept: Corpus, given: dict[str, Any]) -> dict[str, Corpus]:
    """By --split, or else as DATA itself is split."""
    if shares := given.get("split"):
        names = ("train", "valid", "test") if len(shares) == 3 else ("train", "test")
        split = zip(names, shares, kept.split(*shares), strict=True)
        parts = {name: part for name, share, part in split if share}
    else:
        parts = {}
        for name in [] if "part" in given else part_names(Path(given["data"])):
            rows = {document.row for document in Corpus.read(given["data"], part=name)}
            parts[name] = Corpus(document for document in kept if document.row in rows)
    for name, part in parts.items():
        if not part:
            warnings.warn(f"The {name} part would be empty, so there is none.", stacklevel=2)
    return {name: part for name, part in parts.items() if part} or {"all": kept}


def show(result: dict[str, Any]) -> str:
    counts = {name: f"{result[name]:,}" for name in ("documents", "sentences", "tokens", "skipped")}
    parts = {f"in {name}": f"{size:,}" for name, size in result["parts"].items() if name != "all"}
    return table({**counts, **parts, "fingerprint": result["fingerprint"]})
