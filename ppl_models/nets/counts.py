"""A stand-in for the decoder that is made of token counts, and is hundreds of times cheaper."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ppl_models.nets.lexicon import WordTable
from ppl_models.nets.precision import autocast

_FOLLOWERS = 48  # that are kept for each token
_DISCOUNT = 1.5  # above 1, so that no pair predicts only the place where it was counted
_CACHE_SHARE = 0.2
_CACHE_HALF = 20  # after this many tokens the cache has half of its share


class CountDecoder:
    """p(token) is proportional to base(token) exp(W[token] . plan), with the topic head's W.

    With `context` the base is a bigram model, and the result is mixed with a cache of the
    document's earlier tokens. A pretrained decoder knows roughly that much, so the plan learns only
    what that decoder will lack. Without it the base is the unigrams, and the plan learns all of a
    document's words, which steers better. Markers have one fixed probability.

    documents: each one's tokens and markers, with its end-of-text.
    """

    def __init__(
        self, words: WordTable, documents: Sequence[np.ndarray], end: int, context: bool
    ) -> None:
        self.words, self.end, self.marker, self.context = words, end, len(words.rows), context
        stream = np.concatenate([[end], *documents]).astype(np.int64)
        is_word = stream[1:] != self.marker
        previous, tokens = stream[:-1][is_word], stream[1:][is_word]
        self.marker_share = (len(stream) - len(tokens)) / (len(stream) + 1)
        counts = np.bincount(tokens, minlength=self.marker) + 0.1
        followers, shares = _bigrams(previous, tokens, self.marker + 1, context * _FOLLOWERS)

        device = words.weight.device
        self.followers = torch.from_numpy(followers).to(device)
        self.shares = torch.from_numpy(shares).float().to(device)
        self.unigram = torch.from_numpy(counts / counts.sum()).float().to(device)
        by_row = self.unigram.new_zeros(int(words.rows.max()) + 1)
        self.log_row_share = by_row.index_add(0, words.rows, self.unigram).clamp(min=1e-30).log()

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, *_prompt: Tensor) -> Tensor:
        """As `Decoder.token_log_probs`. It does not read titles."""
        assert plans is not None
        is_marker, is_end = tokens == self.marker, tokens == self.end
        scored = is_end.cumsum(1) - is_end.long() == 0
        sentence = (is_marker.cumsum(1) - is_marker.long()).clamp(max=plans.shape[1] - 1)
        words = tokens.masked_fill(is_marker, self.end)[..., None]
        previous = nn.functional.pad(tokens[:, :-1], (1, 0), value=self.end)
        followers, shares = self.followers[previous], self.shares[previous]  # [.., followers]

        backoff = 1 - shares.sum(-1)
        base = backoff * self.unigram[words[..., 0]] + (shares * (followers == words)).sum(-1)
        tilts = self._log_tilts(plans, sentence, torch.cat([words, followers], -1))
        normaliser = backoff + (shares * tilts[..., 1:].exp()).sum(-1)
        word = (base / normaliser).log() + tilts[..., 0]
        if self.context:
            # Outside the tilt. Inside it, the plan would shun the words that a document repeats.
            earlier = (~is_marker).cumsum(1) - (~is_marker).long()
            repeats = (tokens[:, :, None] == tokens[:, None, :]).tril(-1).sum(-1)
            each = _CACHE_SHARE / (earlier + _CACHE_HALF)
            word = torch.logaddexp(torch.log1p(-each * earlier) + word, (each * repeats).log())
        log_probs = torch.where(
            is_marker, np.log(self.marker_share), np.log1p(-self.marker_share) + word
        )
        return log_probs * scored

    def _log_tilts(self, plans: Tensor, sentence: Tensor, tokens: Tensor) -> Tensor:
        """W[token] . plan, shifted so that its exponential averages to 1 under the unigrams.

        tokens, result: [rows, positions, any], each under the plan of its position's sentence.
        """
        used = torch.arange(plans.shape[1], device=plans.device) <= sentence[:, -1:]
        size = len(self.log_row_share)
        with autocast(plans.device):
            topics = linear(plans[used], self.words.weight[:size])
        log_shares = (topics + self.log_row_share).log_softmax(-1)  # [real sentences, rows of W]
        start = size * (used.flatten().cumsum(0).view_as(used) - 1)
        rows = self.words.rows[tokens]
        wanted = start.gather(1, sentence)[..., None] + rows
        tilted = log_shares.flatten().gather(0, wanted.flatten()).view_as(wanted)
        return tilted - self.log_row_share[rows]


def _bigrams(
    previous: np.ndarray, tokens: np.ndarray, size: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's likeliest followers and their discounted shares, both [size, most]."""
    pairs, counts = np.unique(previous * size + tokens, return_counts=True)
    order = np.lexsort((-counts, pairs // size))
    (first, second), counts = np.divmod(pairs[order], size), counts[order]
    rank = np.arange(len(first)) - np.searchsorted(first, first)
    kept = (rank < most) & (counts > _DISCOUNT)
    first, second, counts, rank = first[kept], second[kept], counts[kept], rank[kept]
    followers, shares = np.zeros((size, most), dtype=np.int64), np.zeros((size, most))
    followers[first, rank] = second
    # The extra count leaves the unigrams a share that float32 can hold.
    shares[first, rank] = (counts - _DISCOUNT) / (1.001 * np.bincount(previous)[first])
    return followers, shares
