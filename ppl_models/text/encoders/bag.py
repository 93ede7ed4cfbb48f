"""A guide's encoder that is cheap enough to see a whole corpus: sums of token vectors."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ppl_models.text.batch import Batch, to_device
from ppl_models.text.encoders.hierarchical import Encoder, Features
from ppl_models.text.encoders.summary import SummaryTransformer
from ppl_models.text.indexing import spread
from ppl_models.text.lexicon import WordTable


class Bag(nn.Module):
    """Rows of token ids -> [rows, width]: each row's summed vectors, normalised."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.words = WordTable(vocabulary, width, scale=1.0)
        self.norm = nn.LayerNorm(width)

    def encode(self, rows: Sequence[np.ndarray]) -> Tensor:
        return self.norm(self.sums(rows))

    def sums(self, rows: Sequence[np.ndarray]) -> Tensor:
        device = self.words.rows.device
        tokens = to_device(np.concatenate(rows).astype(np.int64), device)
        starts = to_device(np.cumsum([0, *map(len, rows[:-1])]), device)
        return embedding_bag(self.words.rows[tokens], self.words.weight, starts, mode="sum")


class BagEncoder(Bag, Encoder):
    """A sentence is the bag of its tokens, and a document the bag of all of them.

    To look ahead, a sentence-level Transformer of `layers` layers adds to each sentence's features.
    """

    def __init__(self, vocabulary: int, width: int, layers: int, look_ahead: bool) -> None:
        super().__init__(vocabulary, width)
        self.document_norm = nn.LayerNorm(width)
        self.ahead = SummaryTransformer(width, layers) if look_ahead else None
        if self.ahead is not None:  # at first it adds nothing: a bag's own features learn faster
            nn.init.zeros_(self.ahead.norm.weight)

    def forward(self, batch: Batch) -> Features:
        sums = spread(self.sums(batch.sentence_tokens), batch.sentence_mask)
        sentences = self.looking_ahead(self.norm(sums), batch.sentence_mask)
        return Features(sentences, self.document_norm(sums.sum(1)))

    def looking_ahead(self, sentences: Tensor, mask: Tensor) -> Tensor:
        sentences = sentences * mask[..., None]
        if self.ahead is None:
            return sentences
        return sentences + self.ahead.in_context(sentences, mask)[0]
