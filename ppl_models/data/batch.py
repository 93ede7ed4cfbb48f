"""Documents as padded tensors, and the order in which an epoch visits them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.document import Document, Encoding
from ppl_models.data.tokenizer import Tokenizer
from ppl_models.errors import InputError, counted

_POOL = 32  # batches that are sorted by length together


class Counts(NamedTuple):
    """What the host knows of tokens on a device, so that it need not wait to count them."""

    tokens: int | None = None  # with each end-of-text, and without markers
    sentences: int | None = None

    def times(self, copies: int) -> "Counts":
        return Counts(*(None if each is None else copies * each for each in self))


UNCOUNTED = Counts()


@dataclass(frozen=True, repr=False)
class Batch:
    """What a model and its guide are called with."""

    documents: Sequence[Document]
    encodings: Sequence[Encoding]
    tokens: Tensor  # [documents, positions]: text and markers, then end-of-text up to the width
    sentence_mask: Tensor  # [documents, sentences]: False at padding
    counts: Counts = field(default=UNCOUNTED, init=False)  # so a copy with other tokens has none

    def __len__(self) -> int:
        return len(self.documents)

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self), 'document')}, {counted(self.token_count, 'token')}>"

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @property
    def sentences(self) -> list[list[str]]:
        return [
            [document.text[a:b].strip() for a, b in pairwise([0, *encoding.text_breaks, None])]
            for document, encoding in zip(self.documents, self.encodings, strict=True)
        ]

    @property
    def sentence_tokens(self) -> list[np.ndarray]:
        """The ids of every sentence of every document, in order, with no markers."""
        return [part for e in self.encodings for part in np.split(e.tokens, e.token_breaks)]

    @property
    def titles(self) -> list[str | None]:
        return [document.title for document in self.documents]

    @property
    def fields(self) -> list[Mapping[str, Any]]:
        return [document.fields for document in self.documents]

    @property
    def token_count(self) -> int:
        """Perplexity's N: the texts' own tokens and one end-of-text each. No markers or titles."""
        return sum(len(encoding.tokens) + 1 for encoding in self.encodings)


def collate(
    documents: Sequence[Document], tokenizer: Tokenizer, marker: int | None, device: torch.device
) -> Batch:
    encodings = [tokenizer.encoding(document) for document in documents]
    rows = [marked(encoding, marker, tokenizer.end) for encoding in encodings]
    tokens, _ = pad(rows, device, fill=tokenizer.end)
    sentences = [len(encoding.token_breaks) + 1 for encoding in encodings]
    batch = Batch(documents, encodings, tokens, sent(prefix_mask(sentences), device))
    if not any(tokenizer.end in encoding.tokens for encoding in encodings):
        object.__setattr__(batch, "counts", Counts(batch.token_count, sum(sentences)))
    return batch


def marked(encoding: Encoding, marker: int | None, end: int) -> np.ndarray:
    """The last sentence ends in `end`, and every other in `marker`, if there is one."""
    tokens = encoding.tokens
    if marker is not None:
        tokens = np.insert(tokens, encoding.token_breaks, marker)
    return np.append(tokens, end)


def pad(rows: Sequence[np.ndarray], device: torch.device, fill: int = 0) -> tuple[Tensor, Tensor]:
    """Rows of ids as one [rows, longest] tensor, and a mask that is False at padding."""
    mask = prefix_mask([len(row) for row in rows])
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return sent(ids, device), sent(mask, device)


def prefix_mask(lengths: Sequence[int]) -> np.ndarray:
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA copies it before it returns, but does not wait for the work that is queued."""
    return torch.from_numpy(array).to(device, non_blocking=torch.device(device).type == "cuda")


def unpadded_groups(counts: Sequence[int], size: int) -> list[list[int]]:
    """Every index once, in groups with one number of sentences: a guide need not know padding."""
    by_count = defaultdict(list)
    for index, count in enumerate(counts):
        by_count[count].append(index)
    return [
        alike[at : at + size] for alike in by_count.values() for at in range(0, len(alike), size)
    ]


def shuffled_groups(lengths: Sequence[int] | np.ndarray, size: int, seed: int) -> list[np.ndarray]:
    """One epoch: every index once, in groups of similar length, which need little padding."""
    if size < 1:
        raise InputError(f"A batch has at least one document, not {size}.")
    random = np.random.default_rng(seed % 2**63)
    order, sizes = random.permutation(len(lengths)), np.asarray(lengths)
    groups = []
    for pool in np.split(order, range(size * _POOL, len(order), size * _POOL)):
        by_length = pool[np.argsort(sizes[pool], kind="stable")]
        groups += np.split(by_length, range(size, len(pool), size))
    return [groups[index] for index in random.permutation(len(groups))]
