"""`Run.encode`: a corpus's posterior, written to HDF5 a block at a time. See docs/formats.md."""

import json
import os
from typing import Any

import h5py
import numpy as np
import torch

from ppl_models.data.corpus import Texts
from ppl_models.data.files import free_path, writing
from ppl_models.infer.traces import Guide
from ppl_models.recipes.options import Drawing
from ppl_models.runs.abilities import HasLatents, require
from ppl_models.runs.posterior import Posterior, posterior
from ppl_models.seeding import derive_seed
from ppl_models.train.logs import progress_bar

KIND = "ppl-models posterior"
FORMAT = 1
_BLOCK = 512  # documents


def encode(
    model: Any,
    guide: Guide | None,
    texts: Texts,
    out: str | os.PathLike[str],
    options: Drawing,
    overwrite: bool,
    progress: bool,
) -> None:
    path = free_path(out, overwrite)
    corpus = require(model, HasLatents).keep(texts)
    with (
        writing(path) as partial,
        h5py.File(partial, "w") as file,
        progress_bar(total=len(corpus), desc="encoding", unit="doc", disable=not progress) as bar,
    ):
        file.attrs.update(kind=KIND, format=FORMAT, seed=str(options.seed))
        for at in range(0, len(corpus), _BLOCK):
            seed = derive_seed(options.seed, at) if at else options.seed
            own = options.model_copy(update={"seed": seed})
            block = posterior(model, guide, corpus[at : at + _BLOCK], own)
            for name, values in _datasets(block, at).items():
                _append(file, name, values)
            bar.update(len(block.corpus))
        _append(file, "skipped/row", np.array([skip.row for skip in corpus.skipped], dtype=int))
        _append(file, "skipped/reason", _strings(skip.reason for skip in corpus.skipped))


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


def _append(file: h5py.File, name: str, new: np.ndarray) -> None:
    if name not in file:
        inner = new.shape[1:]
        file.create_dataset(name, (0, *inner), new.dtype, maxshape=(None, *inner))
    before = len(file[name])
    file[name].resize(before + len(new), axis=0)
    file[name][before:] = new
