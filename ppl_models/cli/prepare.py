"""`ppl-models prepare`, which holds a block of documents at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ppl_models.cli.opening import output_of
from ppl_models.cli.printing import table
from ppl_models.data.config import LengthConfig, ReadConfig
from ppl_models.data.corpus import Corpus, Fingerprint, split_places, stream
from ppl_models.data.document import Document, Skip, blocks
from ppl_models.data.lengths import report_skips
from ppl_models.data.prepared import PreparedWriter, is_prepared, part_names, read_prepared
from ppl_models.errors import InputError, warn
from ppl_models.progress import progress_bar
from ppl_models.text.checkpoints import context_length
from ppl_models.text.config import DecoderConfig
from ppl_models.text.pretrained import load_description
from ppl_models.text.tokenizer import Tokenizer


def run(given: dict[str, Any]) -> dict[str, Any]:
    out = output_of(given) if "out" in given else None
    if out is not None and out.path.exists() and not is_prepared(out.path):
        raise InputError(
            f"{out.path} exists already, and is no prepared corpus. Choose another --out."
        )
    lengths, reading, data = (
        LengthConfig.pick(given),
        ReadConfig.pick(given),
        Path(given["data"]).expanduser(),
    )
    if "split" in given:
        split_places([], given["split"])  # a mistake in it is found before the work
    records = stream(data, reading)
    stored = Corpus.read(data) if is_prepared(data) else Corpus([])
    titles, options = bool(reading.title_field) or stored.has_titles, DecoderConfig.pick(given)
    config, backend = load_description(options.decoder)
    tokenizer, fingerprint = Tokenizer(backend, context_length(config)), Fingerprint()
    tokenizer.chosen_splitter = options.splitter or stored.origin.splitter
    skipped: list[Skip] = []
    rows: list[int] = []
    digests: list[int] = []
    sizes = Counter[str]()
    sifted = tokenizer.sift(map(fingerprint.add, records), titles, lengths)
    kept = _documents(chain.from_iterable(sifted), skipped)
    with (
        nullcontext() if out is None else out.writing_hdf5() as hdf5,
        progress_bar(desc="preparing", unit=" documents", delay=5, leave=False) as bar,
    ):
        file = None if hdf5 is None else PreparedWriter(hdf5, tokenizer.key)
        for block in blocks(kept):
            bar.update(len(block))
            for document in block:
                digests.append(document.source_digest)
                rows.append(document.row)
                tokens, _, breaks, _ = tokenizer.encoding(document)
                sizes.update(pieces=1, sentences=len(breaks) + 1, tokens=len(tokens) + 1)
            if file is not None:
                file.append(block)
        skipped.sort()
        documents = len({*rows})  # within one file, a row tells a piece's source
        report_skips(documents, skipped)
        parts = _parts(data, rows, np.array(digests), given)
        if file is not None:
            file.finish(parts, skipped)
    return {
        "documents": documents,
        **sizes,
        "skipped": len(skipped),
        "skipped_reasons": dict(Counter(skip.reason for skip in skipped)),
        "parts": {name: len({rows[at] for at in part}) for name, part in parts.items()},
        "splitter": tokenizer.splitter,
        "fingerprint": str(fingerprint),
    }


def _documents(items: Iterable[Document | Skip], skipped: list[Skip]) -> Iterator[Document]:
    for item in items:
        if isinstance(item, Skip):
            skipped.append(item)
        else:
            yield item


def _parts(
    data: Path, rows: list[int], digests: np.ndarray, given: dict[str, Any]
) -> dict[str, np.ndarray]:
    """The places of each one's documents: by --split, or else as DATA itself is split."""
    if shares := given.get("split"):
        names = ("train", "valid", "test") if len(shares) == 3 else ("train", "test")
        split = zip(names, shares, split_places(digests, shares), strict=True)
        parts = {name: part for name, share, part in split if share}
    else:
        parts = {}
        for name in [] if "part" in given else part_names(data):
            documents, _ = read_prepared(data, ReadConfig.parse({"part": name}))
            parts[name] = np.flatnonzero(np.isin(rows, documents.rows))
    for name, part in parts.items():
        if not len(part):
            warn(f"The {name} part would be empty, so there is none.")
    return {name: part for name, part in parts.items() if len(part)} or {
        "all": np.arange(len(rows))
    }


def show(result: dict[str, Any]) -> str:
    counts = {name: f"{result[name]:,}" for name in ("documents", "sentences", "tokens", "skipped")}
    if result["pieces"] > result["documents"]:
        counts["documents"] += f", in {result['pieces']:,} pieces"
    parts = {f"in {name}": f"{size:,}" for name, size in result["parts"].items() if name != "all"}
    return table({**counts, **parts, "fingerprint": result["fingerprint"]})
