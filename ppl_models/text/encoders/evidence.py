"""A bag of words that weighs each token by how much it can tell a decoder."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ppl_models.text.batch import Batch, to_device
from ppl_models.text.encoders.bag import BagEncoder
from ppl_models.text.encoders.hierarchical import Features
from ppl_models.text.indexing import spread
from ppl_models.text.layers import FewWeights
from ppl_models.text.lexicon import WordTable

_MOST_REPEATS, _OCTAVES = 3, 16


class TokenWeights(FewWeights):
    """A decoder copies what it has read, so a repeated token says little about the latents.

    A weight is a product of factors: for how often the token has occurred and whether it has in
    the same pair, for its position, and for its rank among the corpus's tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.by_repeats = nn.Parameter(torch.zeros(2 * (_MOST_REPEATS + 1)))
        self.by_position = nn.Parameter(torch.zeros(_OCTAVES))
        self.by_rank = nn.Parameter(torch.zeros(_OCTAVES))

    def forward(self, documents: list[np.ndarray], ranks: Tensor) -> Tensor:
        """A weight for each token of these documents, end to end. `ranks` has each one's."""
        tokens = np.concatenate(documents).astype(np.int64)
        owners = np.repeat(np.arange(len(documents)), [*map(len, documents)])
        positions = _earlier(owners)
        previous = np.where(positions > 0, np.roll(tokens, 1), -1)
        repeats = 2 * _earlier(owners, tokens).clip(max=_MOST_REPEATS)
        repeats += _earlier(owners, tokens, previous) > 0
        log_weights = (
            self.by_repeats[to_device(repeats, ranks.device)]
            + self.by_position[_octave(to_device(positions, ranks.device))]
            + self.by_rank[_octave(ranks)]
        )
        return (self.speed * log_weights).exp()


class EvidenceEncoder(BagEncoder):
    """To the weighted bag it adds the same sums of the model's own word vectors, if it has any.

    Those are what the likelihood's gradient in a plan is made of. A sentence also gets the sum for
    the text before it, which the decoder has read by then.
    """

    topics: WordTable | None

    def __init__(
        self, vocabulary: int, width: int, layers: int, look_ahead: bool, topics: WordTable | None
    ) -> None:
        super().__init__(vocabulary, width, layers, look_ahead)
        vars(self)["topics"] = topics  # the model's, so it is not registered
        self.token_weights = TokenWeights()
        size = 1 + (0 if topics is None else topics.weight.shape[1])
        self.of_document, self.of_sentence = nn.Linear(size, width), nn.Linear(2 * size, width)

    def forward(self, batch: Batch) -> Features:
        mask, rows, device = batch.sentence_mask, batch.sentence_tokens, self.words.rows.device
        tokens = to_device(np.concatenate(rows).astype(np.int64), device)
        starts = to_device(np.cumsum([0, *map(len, rows[:-1])]), device)
        weights = self.token_weights([e.tokens for e in batch.encodings], self.words.rows[tokens])

        def summed(table: Tensor, at: Tensor) -> Tensor:
            sums = embedding_bag(at, table, starts, mode="sum", per_sample_weights=weights)
            return spread(sums, mask)

        bags = summed(self.words.weight, self.words.rows[tokens])
        counts = summed(bags.new_ones(1, 1), torch.zeros_like(tokens))
        sums = bags[..., :0]
        if self.topics is not None:
            table = self.topics.weight.detach()
            sums = summed(table, self.topics.rows[tokens]) / table[::64].square().mean().sqrt()
        own, before = (
            _scaled(sums, counts),
            _scaled(sums.cumsum(1) - sums, counts.cumsum(1) - counts),
        )
        sentences = self.norm(bags) + self.of_sentence(torch.cat([own, before], -1))
        whole = self.of_document(_scaled(sums.sum(1), counts.sum(1)))
        return Features(
            self.looking_ahead(sentences, mask), self.document_norm(bags.sum(1)) + whole
        )


def _scaled(sums: Tensor, counts: Tensor) -> Tensor:
    """Sums of about unit size, and how many tokens they are of."""
    return torch.cat([sums / (counts + 5).sqrt(), counts.log1p() / 2 - 2], -1)


def _earlier(*columns: np.ndarray) -> np.ndarray:
    """For each place, how many before it are the same in every column."""
    order = np.lexsort(columns)  # it is stable
    is_first = np.any([np.diff(each[order], prepend=-2) != 0 for each in columns], axis=0)
    at, counts = np.arange(len(order)), np.empty_like(order)
    counts[order] = at - np.maximum.accumulate(at * is_first)
    return counts


def _octave(numbers: Tensor) -> Tensor:
    return (numbers + 1.5).log2().long().clamp(max=_OCTAVES - 1)
