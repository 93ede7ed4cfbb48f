"""The hierarchical encoder (eq. 14 and 15), and the flat one that the paper compares it with."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import one_hot

from ppl_models.text.batch import Batch, pad
from ppl_models.text.encoders.summary import Summary, SummaryTransformer
from ppl_models.text.indexing import spread


class Features(NamedTuple):
    """A sentence's features are from that sentence alone, unless the encoder looks ahead."""

    sentences: Tensor  # [documents, sentences, width]: 0 at padding
    document: Tensor  # [documents, width]


class Encoder(nn.Module):
    """batch -> Features"""

    width: int
    may_be_partly_used = True  # a guide need not use all the features, so check_guide allows that


class HierarchicalEncoder(Encoder):
    """`words` maps a batch to [all its sentences, words.width]. It is the part to swap."""

    def __init__(
        self,
        words: nn.Module,
        width: int,
        layers: int,
        look_ahead: bool,
        summary: Summary = SummaryTransformer,
    ) -> None:
        super().__init__()
        self.width, self.look_ahead = width, look_ahead
        self.words = words
        self.project = nn.Sequential(nn.Linear(words.width, width), nn.LayerNorm(width))  # type: ignore[arg-type]
        self.sentences = summary(width, layers)

    def forward(self, batch: Batch) -> Features:
        mask = batch.sentence_mask
        sentences = spread(self.project(self.words(batch)), mask)
        if self.look_ahead:
            return Features(*self.sentences.in_context(sentences, mask))
        return Features(sentences, self.sentences(sentences, mask))


class FlatEncoder(Encoder):
    """A sentence's features are the mean of its tokens' states, so they always look ahead.

    It is as deep as the two levels of the hierarchical encoder together.
    """

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(vocabulary, width)
        self.reader = SummaryTransformer(width, 2 * layers)

    def forward(self, batch: Batch) -> Features:
        tokens, mask = pad([each.tokens for each in batch.encodings], batch.device)
        states, document = self.reader.in_context(self.embedding(tokens), mask)
        numbers = [
            np.searchsorted(each.token_breaks, range(len(each.tokens)), side="right")
            for each in batch.encodings
        ]
        sentence, _ = pad(numbers, batch.device)
        # [documents, sentences, positions]
        holds = (one_hot(sentence, batch.sentence_mask.shape[1]) * mask[..., None]).mT.to(states)
        return Features(holds @ states / holds.sum(-1, keepdim=True).clamp(min=1), document)
