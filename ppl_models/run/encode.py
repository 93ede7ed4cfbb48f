"""`Run.encode`: a corpus's posterior, written to HDF5 a block at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import h5py
import numpy as np

from ppl_models import processes
from ppl_models.data.corpus import Corpus, sources_of
from ppl_models.data.document import Skip
from ppl_models.data.files import OutputFile, append_rows
from ppl_models.data.items import digest_of
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, warn
from ppl_models.infer.traces import Guide
from ppl_models.progress import progress_bar
from ppl_models.protocol import Model
from ppl_models.run.comparable import hashed
from ppl_models.run.config import PosteriorConfig, SamplingConfig
from ppl_models.run.documents import kept_by
from ppl_models.run.latents import posterior
from ppl_models.run.posterior import Posterior

KIND = "ppl-models posterior"
FORMAT = 1
_BLOCK = 512  # documents or pieces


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

    sources = sources_of(kept)
    # Each block begins with the first piece of a document, and so has all the pieces of its own.
    edges = np.append(0, np.bincount(sources.numbers).cumsum())
    firsts = np.unique(edges[:-1] // _BLOCK, return_index=True)[1].tolist()
    spans = list(pairwise([*firsts, sources.count]))

    def encode_block(span: tuple[int, int]) -> dict[str, np.ndarray]:
        before, end = span
        block = kept.take(sources.order[edges[before] : edges[end]])
        options = PosteriorConfig.parse(config.model_dump())
        found = posterior(model, guide, block, options)
        shared = {
            f"corpus/{site}/{name}": each.numpy()
            for site in found.by_corpus
            for name, each in found[site]._asdict().items()
        }
        return _datasets(found.whole(), before) | _of_pieces(found, before) | shared

    together, shapes = processes.count(), None
    with (
        processes.on_first(lambda: _new_file(out, kept.skipped, config.seed)) as file,
        progress_bar(total=sources.count, desc="encoding", unit="doc", disable=not progress) as bar,
    ):
        for at in range(0, len(spans), together):
            for block in processes.shared_map(encode_block, spans[at : at + together]):
                own = {name: values.shape[1:] for name, values in block.items()}
                shapes = shapes or own
                if unlike := sorted(name for name, _ in own.items() ^ shapes.items()):
                    raise InputError(
                        f"The shape of {unlike[0]} varies between documents. Use posterior."
                    )
                if file is not None:
                    _append(file, block)
                bar.update(len(block["documents/row"]))


def _append(file: h5py.File, block: dict[str, np.ndarray]) -> None:
    for name, values in block.items():
        if not name.startswith("corpus/"):
            append_rows(file, name, values)
        elif name not in file:  # every block has the same
            file[name] = values


@contextmanager
def _new_file(out: OutputFile, skipped: Sequence[Skip], seed: int) -> Iterator[h5py.File]:
    with out.writing_hdf5() as file:
        file.attrs.update(kind=KIND, format=FORMAT, seed=str(seed))
        append_rows(file, "skipped/row", np.array([skip.row for skip in skipped], dtype=int))
        append_rows(file, "skipped/reason", _strings(skip.reason for skip in skipped))
        yield file


def _datasets(block: Posterior, before: int) -> dict[str, np.ndarray]:
    documents = block.labels()
    rows = documents.row.to_numpy() + (before if isinstance(block.corpus, Vectors) else 0)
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
        if site in ("documents", "sentences", "pieces", "skipped", "corpus"):
            raise InputError(f'The file has a group "{site}" of its own. Rename that site.')
        if site in (*block.by_document, *block.by_sentence):
            found |= {f"{site}/{name}": each for name, each in _arrays(block, site).items()}
        elif not before and site not in block.by_corpus:
            warn(f'"{site}" is left out, since its shape varies between documents.')
    return found


def _of_pieces(block: Posterior, before: int) -> dict[str, np.ndarray]:
    """The own latents of each piece of a long document, which the other groups have joined."""
    numbers = block.sources.numbers
    places = np.flatnonzero(np.bincount(numbers)[numbers] > 1)
    found = {
        "pieces/document": before + numbers[places],
        "pieces/start": block.sources.starts[places],
    }
    for site in block.by_document:
        found |= {f"pieces/{site}/{name}": e[places] for name, e in _arrays(block, site).items()}
    return found


def _arrays(block: Posterior, site: str) -> dict[str, np.ndarray]:
    mean, scale, draws = block.joined(site)
    return {"mean": mean.numpy(), "scale": scale.numpy(), "draws": draws.transpose(0, 1).numpy()}


def _strings(texts: Any) -> np.ndarray:
    """An HDF5 string cannot hold a NUL, so that becomes its symbol."""
    return np.array([text.replace("\0", "\u2400") for text in texts], dtype=h5py.string_dtype())
