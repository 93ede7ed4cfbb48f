"""A stand-in for the decoder that is made of token counts, and is hundreds of times cheaper."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import embedding

from ppl_models.data.document import blocks
from ppl_models.infer.precision import may_sample_gradients
from ppl_models.text.batch import Counts
from ppl_models.text.decoders.base import Given, count_before
from ppl_models.text.indexing import places, take

_BLOCK = 4096  # documents
_FOLLOWERS = 48  # that are kept for each token
_DISCOUNT = 1.5  # above 1, so that no pair predicts only the place where it was counted
_CACHE_SHARE = 0.2
_CACHE_HALF = 20  # after this many tokens the cache has half of its share
# In `fit`, the normaliser is exact over a batch's own rows and the likeliest, and the others are
# sampled.
_LIKELIEST, _SAMPLED = 512, 512


class Table(Protocol):
    """The plan's term in the logits."""

    rows: Tensor  # [vocabulary]: each token's row

    def tilts(self, plans: Tensor, rows: Tensor, /) -> Tensor:
        """[plans, rows]"""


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
        self.follower_rows = words.rows[self.followers]
        self.shares = torch.from_numpy(shares).float().to(device)
        self.unigram = torch.from_numpy(counts / counts.sum()).float().to(device)
        by_row = self.unigram.new_zeros(int(words.rows.max()) + 1)
        self.log_row_share = by_row.index_add(0, words.rows, self.unigram).clamp(min=1e-30).log()
        self.backoff = 1 - self.shares.sum(-1)

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Given) -> Tensor:
        """As `Decoder.token_log_probs`. It does not read titles."""
        assert plans is not None
        is_marker, is_end = tokens == self.marker, tokens == self.end
        scored = count_before(is_end) == 0
        sentence = count_before(is_marker).clamp(max=plans.shape[1] - 1)
        words = tokens.masked_fill(is_marker, self.end)
        previous = nn.functional.pad(tokens[:, :-1], (1, 0), value=self.end)
        followers, follower_rows, shares = (  # [rows, positions, followers]
            embedding(previous, each) for each in (self.followers, self.follower_rows, self.shares)
        )
        backoff = self.backoff[previous]
        base = backoff * self.unigram[words] + (shares * (followers == words[..., None])).sum(-1)
        rows = torch.cat([self.words.rows[words][..., None], follower_rows], -1)
        tilts = self._log_tilts(plans, sentence, rows, given.counts)
        normaliser = backoff + (shares * tilts[..., 1:].exp()).sum(-1)
        word = (base / normaliser).log() + tilts[..., 0]
        if self.context:
            # Outside the tilt. Inside it, the plan would shun the words that a document repeats.
            earlier = count_before(~is_marker)
            repeats = _earlier_copies(tokens)
            each = _CACHE_SHARE / (earlier + _CACHE_HALF)
            word = torch.logaddexp(torch.log1p(-each * earlier) + word, (each * repeats).log())
        log_probs = torch.where(
            is_marker, np.log(self.marker_share), np.log1p(-self.marker_share) + word
        )
        return log_probs * scored

    def _log_tilts(self, plans: Tensor, sentence: Tensor, rows: Tensor, counts: Counts) -> Tensor:
        """W[row] . plan, shifted so that its exponential averages to 1 under the unigrams.

        rows, result: [texts, positions, any], each under the plan of its position's sentence. A row
        that the normaliser leaves out gets that average.
        """
        used = torch.arange(plans.shape[1], device=plans.device) <= sentence[:, -1:]
        chosen, log_weights = self._columns(rows[..., 0])
        topics = self.words.tilts(take(plans, places(used, counts.sentences)), chosen)
        log_shares = (topics + log_weights).log_softmax(-1)  # [real sentences, chosen]
        column = rows.new_full(self.log_row_share.shape, -1)
        column[chosen] = torch.arange(len(chosen), device=rows.device)
        columns = column.index_select(0, rows.flatten()).view_as(rows)
        is_chosen, columns = columns >= 0, columns.clamp_(min=0)
        start = len(chosen) * (used.flatten().cumsum(0).view_as(used) - 1)
        wanted = (start.gather(1, sentence)[..., None] + columns).flatten()
        tilts = (log_shares - log_weights).flatten().index_select(0, wanted)
        return tilts.view_as(rows) * is_chosen

    def _columns(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that the normaliser sums over, and the log of the share that each stands for."""
        log_shares = self.log_row_share
        is_small = len(log_shares) <= 4 * (_LIKELIEST + _SAMPLED)
        if is_small or not (may_sample_gradients() and own.is_cpu):  # a GPU would have to wait
            return torch.arange(len(log_shares), device=own.device), log_shares
        is_sure = torch.zeros_like(log_shares, dtype=torch.bool)
        is_sure[:_LIKELIEST], is_sure[own.flatten()] = True, True
        others = log_shares.exp() * ~is_sure
        chances = (_SAMPLED * others / others.sum().clamp(min=1e-30)).clamp(max=1) + is_sure
        chosen = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        return chosen, log_shares[chosen] - chances[chosen].log()


def _earlier_copies(tokens: Tensor) -> Tensor:
    """For each position, how often its token has occurred before in its row."""
    ordered, order = tokens.sort(stable=True)
    at = torch.arange(tokens.shape[1], device=tokens.device)
    return torch.empty_like(order).scatter_(1, order, at - torch.searchsorted(ordered, ordered))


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
