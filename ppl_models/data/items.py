"""`Items`: any sequence as data, for a model whose documents are neither texts nor vectors."""

import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils.data import DataLoader

from ppl_models.data.document import Document, text_digest
from ppl_models.errors import InputError, counted
from ppl_models.seeding import sample_places


class Items(Sequence[Any]):
    """It has what the engine uses of a `Corpus`. `rows` are the items' places in the sequence."""

    skipped = ()

    def __init__(self, items: Any, rows: np.ndarray | None = None) -> None:
        if isinstance(items, DataLoader):
            raise InputError("The tools make their own batches. Pass the loader's dataset instead.")
        is_whole = isinstance(items, str | bytes | os.PathLike | Mapping | pd.DataFrame)
        if is_whole or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise InputError(
                f"The data is a Corpus or a sequence of documents, not a {type(items).__name__}. "
                "To read a file, use Corpus.read."
            )
        by_place = hasattr(items, "__len__") and hasattr(items, "__getitem__")
        self._items = items if by_place and not isinstance(items, pd.Series) else list(items)
        self.rows = np.arange(len(self._items)) if rows is None else rows

    def take(self, places: Any) -> Self:
        return type(self)(self._items, self.rows[np.asarray(places, dtype=int)])

    def head(self, n: int) -> Self:
        return self[:n]

    def sample(self, n: int, seed: int) -> Self:
        return self.take(sample_places(len(self), n, seed))

    @property
    def source_count(self) -> int:
        return len(self)

    @property
    def digests(self) -> np.ndarray:
        """Equal strings count as copies of one text. Equal numbers may well be separate draws."""
        pairs = zip(self, self.rows.tolist(), strict=True)
        each = (digest_of(item if isinstance(item, str) else (item, row)) for item, row in pairs)
        return np.fromiter(each, np.int64, len(self))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(np.fromiter(map(digest_of, self), np.int64).tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self._items.__getitem__, self.rows.tolist())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return type(self)(self._items, self.rows[index])
        return self._items[int(self.rows[index])]

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'document')}>"


def digest_of(item: Any) -> int:
    """A 63-bit hash of a document's content, which is the same in every process."""
    if isinstance(item, Document | str):
        return item.digest if isinstance(item, Document) else text_digest(item)
    if isinstance(item, Tensor):
        item = item.detach().cpu().double().numpy()
    if is_dataclass(item):
        item = [getattr(item, each.name) for each in fields(item)]
    if isinstance(item, Mapping):
        item = [*item.items()]
    if isinstance(item, np.ndarray) and item.dtype != object:
        content = repr(item.shape).encode() + item.tobytes()
    elif isinstance(item, list | tuple | np.ndarray):
        content = repr(
            [each if type(each) in (int, float) else digest_of(each) for each in item]
        ).encode()
    else:
        content = pickle.dumps(item)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1
