"""A stand-in for the decoder that is made of token counts, and is hundreds of times cheaper."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from ppl_models.data.document import blocks
from ppl_models.text.batch import Counts
from ppl_models.text.decoders.base import Given, count_before
from ppl_models.text.indexing import places, take

_BLOCK = 4096  # documents
_FOLLOWERS = 48  # that are kept for each token
_DISCOUNT = 1.5  # above 1, so that no pair predicts only the place where it was counted
_CACHE_SHARE = 0.2
_CACHE_HALF = 20  # after this many tokens the cache has half of its share


class Table(Protocol):
    """The plan's term in the logits."""

    rows: Tensor  # [vocabulary]: each token's row

    def tilts(self, plans: Tensor, size: int, /) -> Tensor:
        """[plans, size], for the first rows."""


class CountDecoder:
    """p(token) is proportional to base(token) exp(W[token] . plan), with the topic head's W.

    With `context` the base is a bigram model, and the result is mixed with a cache of the
    document's earlier tokens. A pretrained decoder knows roughly that much, so the plan learns only
    what that decoder will lack. Without it the base is the unigrams, and the plan learns all of a
    document's words, which steers better. Markers have one fixed probability.

    table_for: gives W, from each token's count;
    documents: each one's tokens and markers, with its end-of-text.
    """

    def __init__(
        self,
        table_for: Callable[[np.ndarray], Table],
        documents: Iterable[np.ndarray],
        end: int,
        marker: int,
        context: bool,
    ) -> None:
        self.end, self.marker, self.context = end, marker, context
        pairs = _pair_counts(documents, end, self.marker + 1)
        *by_token, markers = pairs.sum(0)
        self.marker_share = (markers + 1) / (sum(by_token) + markers + 2)
        counts = np.array(by_token) + 0.1
        followers, shares = _bigrams(pairs[:, :-1], context * _FOLLOWERS)

        self.words = words = table_for(counts)
        device = words.rows.device
        self.followers = torch.from_numpy(followers).to(device)
        self.shares = torch.from_numpy(shares).float().to(device)
        self.unigram = torch.from_numpy(counts / counts.sum()).float().to(device)
        by_row = self.unigram.new_zeros(int(words.rows.max()) + 1)
        self.log_row_share = by_row.index_add(0, words.rows, self.unigram).clamp(min=1e-30).log()

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Given) -> Tensor:
        """As `Decoder.token_log_probs`. It does not read titles."""
        assert plans is not None
        is_marker, is_end = tokens == self.marker, tokens == self.end
        scored = count_before(is_end) == 0
        sentence = count_before(is_marker).clamp(max=plans.shape[1] - 1)
        words = tokens.masked_fill(is_marker, self.end)[..., None]
        previous = nn.functional.pad(tokens[:, :-1], (1, 0), value=self.end)
        followers, shares = self.followers[previous], self.shares[previous]  # [.., followers]

        backoff = 1 - shares.sum(-1)
        base = backoff * self.unigram[words[..., 0]] + (shares * (followers == words)).sum(-1)
        tilts = self._log_tilts(plans, sentence, torch.cat([words, followers], -1), given.counts)
        normaliser = backoff + (shares * tilts[..., 1:].exp()).sum(-1)
        word = (base / normaliser).log() + tilts[..., 0]
        if self.context:
            # Outside the tilt. Inside it, the plan would shun the words that a document repeats.
            earlier = count_before(~is_marker)
            repeats = (tokens[:, :, None] == tokens[:, None, :]).tril(-1).sum(-1)
            each = _CACHE_SHARE / (earlier + _CACHE_HALF)
            word = torch.logaddexp(torch.log1p(-each * earlier) + word, (each * repeats).log())
        log_probs = torch.where(
            is_marker, np.log(self.marker_share), np.log1p(-self.marker_share) + word
        )
        return log_probs * scored

    def _log_tilts(self, plans: Tensor, sentence: Tensor, tokens: Tensor, counts: Counts) -> Tensor:
        """W[token] . plan, shifted so that its exponential averages to 1 under the unigrams.

        tokens, result: [rows, positions, any], each under the plan of its position's sentence.
        """
        used = torch.arange(plans.shape[1], device=plans.device) <= sentence[:, -1:]
        size = len(self.log_row_share)
        topics = self.words.tilts(take(plans, places(used, counts.sentences)), size)
        log_shares = (topics + self.log_row_share).log_softmax(-1)  # [real sentences, rows of W]
        start = size * (used.flatten().cumsum(0).view_as(used) - 1)
        rows = self.words.rows[tokens]
        wanted = start.gather(1, sentence)[..., None] + rows
        tilted = log_shares.flatten().gather(0, wanted.flatten()).view_as(wanted)
        return tilted - self.log_row_share[rows]


def _pair_counts(documents: Iterable[np.ndarray], end: int, size: int) -> csr_array:
    """[size, size]: how often each token follows each other. A document starts after `end`."""
    total = csr_array((size, size), dtype=np.int32)
    for block in blocks(documents, _BLOCK):
        stream = np.concatenate([[end], *block]).astype(np.int32)
        ones = np.ones(len(stream) - 1, dtype=np.int32)
        total += csr_array((ones, (stream[:-1], stream[1:])), shape=total.shape)
    return total


def _bigrams(pairs: csr_array, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's likeliest followers and their discounted shares, both [tokens, most]."""
    totals = pairs.sum(1)
    followers, shares = np.zeros((len(totals), most), dtype=np.int64), np.zeros((len(totals), most))
    pairs.sort_indices()
    for token in np.flatnonzero(totals):
        row = slice(*pairs.indptr[token : token + 2])
        seconds, counts = pairs.indices[row], pairs.data[row]
        kept = np.argsort(-counts, kind="stable")[: min(most, (counts > _DISCOUNT).sum())]
        followers[token, : len(kept)] = seconds[kept]
        # The extra count leaves the unigrams a share that float32 can hold.
        shares[token, : len(kept)] = (counts[kept] - _DISCOUNT) / (1.001 * totals[token])
    return followers, shares
