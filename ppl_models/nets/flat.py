"""The rival of the hierarchical encoder: one Transformer over all of a document's tokens."""

import numpy as np
from torch import nn
from torch.nn.functional import one_hot

from ppl_models.data.batch import Batch, pad
from ppl_models.nets.encoder import Encoder, Features
from ppl_models.nets.summary import SummaryTransformer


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
