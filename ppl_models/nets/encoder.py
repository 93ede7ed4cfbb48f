"""The hierarchical encoder (eq. 14 and 15), from which guides get their features."""

from typing import NamedTuple

from torch import Tensor, nn

from ppl_models.data.batch import Batch
from ppl_models.nets.masks import spread
from ppl_models.nets.summary import Summary, SummaryTransformer


class Features(NamedTuple):
    """A sentence's features are from that sentence alone, unless the encoder looks ahead."""

    sentences: Tensor  # [documents, sentences, width]: 0 at padding
    document: Tensor  # [documents, width]


class Encoder(nn.Module):
    """batch -> Features"""

    width: int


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
