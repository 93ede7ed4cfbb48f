"""Documents as padded tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.document import Document, Encoding
from ppl_models.errors import InputError, counted
from ppl_models.text.tokenizer import Tokenizer


class Counts(NamedTuple):
    """A batch's totals, kept on the CPU. Counting them on a GPU would make the CPU wait."""

    tokens: int | None = None  # with each end-of-text, and without markers
    sentences: int | None = None

    def times(self, copies: int) -> "Counts":
        return Counts(*(None if each is None else copies * each for each in self))


UNCOUNTED = Counts()


class MissingField(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError's would quote the message


class _Fields(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise MissingField(
            f'The model reads the field "{name}", which a document lacks. To generate, pass '
            f'fields={{"{name}": ...}}, or --field {name}=VALUE.'
        )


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
        return [_Fields(document.fields) for document in self.documents]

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
    batch = Batch(documents, encodings, tokens, to_device(prefix_mask(sentences), device))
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
    return to_device(ids, device), to_device(mask, device)


def prefix_mask(lengths: Sequence[int]) -> np.ndarray:
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """The copy does not wait for the work that is queued on a GPU."""
    return torch.from_numpy(array).to(device, non_blocking=torch.device(device).type == "cuda")
