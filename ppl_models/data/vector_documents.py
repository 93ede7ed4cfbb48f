"""Documents whose sentences are vectors, as the linear-Gaussian model has them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ppl_models.data.batch import prefix_mask, sent
from ppl_models.errors import counted


@dataclass(frozen=True, repr=False)
class VectorBatch:
    documents: Sequence[Tensor]  # each [sentences, dim]
    x: Tensor  # [documents, sentences, dim]: 0 at padding
    sentence_mask: Tensor  # [documents, sentences]: False at padding

    @classmethod
    def of(cls, documents: Sequence[Tensor], like: Tensor) -> Self:
        x = torch.nn.utils.rnn.pad_sequence(list(documents), batch_first=True).to(like)
        mask = prefix_mask([len(document) for document in documents])
        return cls(documents, x, sent(mask, x.device))

    def __len__(self) -> int:
        return len(self.documents)

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self), 'document')}, {counted(self.token_count, 'vector')}>"

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def token_count(self) -> int:
        """Training reports its loss for each of these."""
        return sum(map(len, self.documents))
