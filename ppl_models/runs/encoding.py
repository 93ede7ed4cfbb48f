"""`Run.encode`: a corpus's posterior, written to HDF5 a block at a time. See docs/formats.md."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
import torch

from ppl_models import processes
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.files import OutputFile, append_rows
from ppl_models.infer.traces import Guide
from ppl_models.recipes.options import Drawing
from ppl_models.runs.abilities import require_sentences
from ppl_models.runs.posterior import Posterior, posterior
from ppl_models.train.logs import progress_bar

KIND = "ppl-models posterior"
FORMAT = 1
_BLOCK = 512  # documents


def encode(
    model: Any,
    guide: Guide | None,
    texts: Texts,
    out: OutputFile,
    options: Drawing,
    progress: bool,
) -> None:
    corpus = require_sentences(model).keep(texts)
    processes.require_alike(
        lambda: {**options.model_dump(), "the data's hash": corpus.fingerprint[:16]}
    )

    def encode_block(at: int) -> dict[str, np.ndarray]:
        return _datasets(posterior(model, guide, corpus[at : at + _BLOCK], options), at)

    starts, together = range(0, len(corpus), _BLOCK), processes.count()
    with (
        processes.on_first(lambda: _new_file(out, corpus, options.seed)) as file,
        progress_bar(total=len(corpus), desc="encoding", unit="doc", disable=not progress) as bar,
    ):
        for at in range(0, len(starts), together):
            for block in processes.shared_map(encode_block, starts[at : at + together]):
                for name, values in block.items() if file is not None else ():
                    append_rows(file, name, values)
                bar.update(len(block["documents/row"]))


@contextmanager
def _new_file(out: OutputFile, corpus: Corpus, seed: int) -> Iterator[h5py.File]:
    with out.writing_hdf5() as file:
        file.attrs.update(kind=KIND, format=FORMAT, seed=str(seed))
        append_rows(file, "skipped/row", np.array([skip.row for skip in corpus.skipped], dtype=int))
        append_rows(file, "skipped/reason", _strings(skip.reason for skip in corpus.skipped))
        yield file


def _datasets(block: Posterior, before: int) -> dict[str, np.ndarray]:
    documents, sentences = block.labels("z_t"), block.labels("z")
    fields = (json.dumps(each.fields, default=str) for each in block.corpus)
    return {
        "documents/row": documents.row.to_numpy(),
        "documents/text": _strings(documents.text),
        "documents/title": _strings(each.title or "" for each in block.corpus),
        "documents/fields": _strings(fields),
        "z_t/mean": block.z_t.mean.numpy(),
        "z_t/scale": block.z_t.scale.numpy(),
        "z_t/draws": block.z_t.draws.transpose(0, 1).numpy(),
        "sentences/document": before + sentences.index.to_numpy(),
        "sentences/position": sentences.position.to_numpy(),
        "sentences/text": _strings(sentences.text),
        "z/mean": torch.cat(block.z.mean).numpy(),
        "z/scale": torch.cat(block.z.scale).numpy(),
        "z/draws": torch.cat(block.z.draws, 1).transpose(0, 1).numpy(),
    }


def _strings(texts: Any) -> np.ndarray:
    """An HDF5 string cannot hold a NUL, so that becomes its symbol."""
    return np.array([text.replace("\0", "\u2400") for text in texts], dtype=h5py.string_dtype())
