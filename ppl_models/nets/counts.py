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
_CACHE_SHARE = 0.15
_CACHE_HALF = 20  # after this many tokens the cache has half of its share


class CountDecoder:
    """p(token) is proportional to base(token | earlier tokens) exp(W[token] . plan).

    The base mixes bigrams, unigrams and the document's own earlier tokens. It knows roughly what a
    pretrained decoder does, so the plan learns what that decoder will lack. W is the topic head's.
    Markers have one fixed probability.

    documents: each one's tokens and markers, with its end-of-text.
    """

    def __init__(self, words: WordTable, documents: Sequence[np.ndarray], end: int) -> None:
        self.words, self.end, self.marker = words, end, len(words.rows)
        stream = np.concatenate([[end], *documents]).astype(np.int64)
        is_word = stream[1:] != self.marker
        previous, tokens = stream[:-1][is_word], stream[1:][is_word]
        self.marker_share = (len(stream) - len(tokens)) / (len(stream) + 1)
        counts = np.bincount(tokens, minlength=self.marker) + 0.1
        followers, shares = _bigrams(previous, tokens, self.marker + 1)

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
        words = tokens.masked_fill(is_marker, self.end)
        previous = nn.functional.pad(tokens[:, :-1], (1, 0), value=self.end)
        followers, shares = self.followers[previous], self.shares[previous]  # [.., followers]

        # The base is backoff * unigram + (1 - cache) * bigram + cache * the earlier tokens' mean.
        earlier = (~is_marker).cumsum(1) - (~is_marker).long()
        cache = _CACHE_SHARE * earlier / (earlier + _CACHE_HALF)
        each_earlier = cache / earlier.clamp(min=1)
        backoff = (1 - cache) * (1 - shares.sum(-1))
        bigram = (shares * (followers == words[..., None])).sum(-1)
        repeats = (tokens[:, :, None] == tokens[:, None, :]).tril(-1).sum(-1)
        base = backoff * self.unigram[words] + (1 - cache) * bigram + each_earlier * repeats

        of_followers, of_document = self._log_tilts(plans, sentence, followers, words)
        tilts = of_document.exp() * ~is_marker[:, None]  # [rows, sentences, positions]
        tilts_before = nn.functional.pad(tilts[..., :-1], (1, 0)).cumsum(-1)
        own = sentence[:, None]
        normaliser = (
            backoff
            + (1 - cache) * (shares * of_followers.exp()).sum(-1)
            + each_earlier * tilts_before.gather(1, own)[:, 0]
        )
        word = (base / normaliser).log() + of_document.gather(1, own)[:, 0]
        log_probs = torch.where(
            is_marker, np.log(self.marker_share), np.log1p(-self.marker_share) + word
        )
        return log_probs * scored

    def _log_tilts(
        self, plans: Tensor, sentence: Tensor, followers: Tensor, words: Tensor
    ) -> tuple[Tensor, Tensor]:
        """W[token] . plan, shifted so that its exponential averages to 1 under the unigrams.

        For each position's followers under its own plan, and for each position's token under every
        plan of its document.
        """
        used = torch.arange(plans.shape[1], device=plans.device) <= sentence[:, -1:]
        size = len(self.log_row_share)
        with autocast(plans.device):
            topics = linear(plans[used], self.words.weight[:size])
        log_shares = (topics + self.log_row_share).log_softmax(-1)  # [real sentences, rows of W]
        start = size * (used.flatten().cumsum(0).view_as(used) - 1)
        rows = self.words.rows
        wanted = (
            start.gather(1, sentence)[..., None] + rows[followers],
            start[..., None] + rows[words][:, None],
        )
        flat = torch.cat([each.flatten() for each in wanted])  # one gather: one dense gradient
        tilts = log_shares.flatten().gather(0, flat) - self.log_row_share[flat % size]
        first, second = tilts.split([each.numel() for each in wanted])
        return first.view_as(wanted[0]), second.view_as(wanted[1])


def _bigrams(previous: np.ndarray, tokens: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's likeliest followers and their discounted shares, both [size, followers]."""
    pairs, counts = np.unique(previous * size + tokens, return_counts=True)
    order = np.lexsort((-counts, pairs // size))
    (first, second), counts = np.divmod(pairs[order], size), counts[order]
    rank = np.arange(len(first)) - np.searchsorted(first, first)
    kept = (rank < _FOLLOWERS) & (counts > _DISCOUNT)
    first, second, counts, rank = first[kept], second[kept], counts[kept], rank[kept]
    followers, shares = np.zeros((size, _FOLLOWERS), dtype=np.int64), np.zeros((size, _FOLLOWERS))
    followers[first, rank] = second
    # The extra count leaves the unigrams a share that float32 can hold.
    shares[first, rank] = (counts - _DISCOUNT) / (1.001 * np.bincount(previous)[first])
    return followers, shares
