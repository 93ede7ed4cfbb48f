"""`Run.encode`: a corpus's posterior, written to HDF5 a block at a time."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from ppl_models import processes
from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Skip
from ppl_models.data.files import OutputFile, append_rows
from ppl_models.data.items import digest_of
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError
from ppl_models.infer.traces import Guide
from ppl_models.run.comparable import hashed
from ppl_models.run.config import PosteriorConfig, SamplingConfig
from ppl_models.run.latents import posterior
from ppl_models.run.posterior import Posterior
from ppl_models.run.protocol import Model, kept_by
from ppl_models.train.logs import progress_bar

KIND = "ppl-models posterior"
FORMAT = 1
_BLOCK = 512  # documents


def encode(
    model: Model,
    guide: Guide | None,
    data: Any,
    out: OutputFile,
    config: SamplingConfig,
    progress: bool,
) -> None:
    kept = kept_by(model, data)
    processes.require_alike(
        lambda: {
            **config.model_dump(),
            "the data's hash": hashed(repr([*map(digest_of, kept)]).encode())[:16],
        }
    )

    def encode_block(at: int) -> dict[str, np.ndarray]:
        options = PosteriorConfig.parse(config.model_dump())
        return _datasets(posterior(model, guide, kept[at : at + _BLOCK], options), at)

    starts, together, shapes = range(0, len(kept), _BLOCK), processes.count(), None
    with (
        processes.on_first(lambda: _new_file(out, kept.skipped, config.seed)) as file,
        progress_bar(total=len(kept), desc="encoding", unit="doc", disable=not progress) as bar,
    ):
        for at in range(0, len(starts), together):
            for block in processes.shared_map(encode_block, starts[at : at + together]):
                own = {name: values.shape[1:] for name, values in block.items()}
                for name, _ in own.items() ^ (shapes := shapes or own).items():
                    raise InputError(
                        f"The shape of {name} varies between documents. Use posterior."
                    )
                for name, values in block.items() if file is not None else ():
                    append_rows(file, name, values)
                bar.update(len(block["documents/row"]))


@contextmanager
def _new_file(out: OutputFile, skipped: Sequence[Skip], seed: int) -> Iterator[h5py.File]:
    with out.writing_hdf5() as file:
        file.attrs.update(kind=KIND, format=FORMAT, seed=str(seed))
        append_rows(file, "skipped/row", np.array([skip.row for skip in skipped], dtype=int))
        append_rows(file, "skipped/reason", _strings(skip.reason for skip in skipped))
        yield file


def _datasets(block: Posterior, before: int) -> dict[str, np.ndarray]:
    documents = block.labels()
    rows = documents.row.to_numpy() + before * isinstance(block.corpus, Vectors)
    found = {"documents/row": rows, "documents/text": _strings(documents.text)}
    if isinstance(block.corpus, Corpus):
        found["documents/title"] = _strings(each.title or "" for each in block.corpus)
        found["documents/fields"] = _strings(
            json.dumps(d.fields, default=str) for d in block.corpus
        )
    for site in block.by_sentence[:1]:
        sentences = block.labels(site)
        found["sentences/document"] = before + sentences.index.to_numpy()
        found["sentences/position"] = sentences.position.to_numpy()
        found["sentences/text"] = _strings(sentences.text)
    for site in block.sites:
        if site in ("documents", "sentences", "skipped"):
            raise InputError(f'The file has a group "{site}" of its own. Rename that site.')
        if site in (*block.by_document, *block.by_sentence):
            mean, scale, draws = block.joined(site)
            parts = {"mean": mean, "scale": scale, "draws": draws.transpose(0, 1)}
            found |= {f"{site}/{name}": values.numpy() for name, values in parts.items()}
        elif not before:
            warnings.warn(
                f'"{site}" is left out, since its shape varies between documents.', stacklevel=2
            )
    return found


def _strings(texts: Any) -> np.ndarray:
    """An HDF5 string cannot hold a NUL, so that becomes its symbol."""
    return np.array([text.replace("\0", "\u2400") for text in texts], dtype=h5py.string_dtype())
