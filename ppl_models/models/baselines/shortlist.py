"""A cheaper vocabulary for the LSTMs, which would otherwise spend most of a step on rare tokens."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

_COVERED = 0.99  # of a corpus's tokens


class Shortlist(nn.Module):
    """p(token) = p(its row) p(token | row). A common token has a row, and the others share row 0.

    Within row 0 the probabilities are smoothed counts, so the likelihood still sums to one over
    the whole vocabulary. If there are rows enough, or `most` is 0, each token is its own row.

    always: the tokens that have a row whatever the corpus, such as end-of-text.
    """

    rows: Tensor  # [vocabulary]
    log_shares: Tensor  # [vocabulary]: log p(token | row)

    def __init__(self, vocabulary: int, most: int, always: list[int]) -> None:
        super().__init__()
        self.is_whole, self.always = not 0 < most < vocabulary, always
        self.size = vocabulary if self.is_whole else most
        self.register_buffer("rows", torch.arange(vocabulary), persistent=not self.is_whole)
        self.register_buffer("log_shares", torch.zeros(vocabulary), persistent=not self.is_whole)
        self._choose(1 / np.arange(1, vocabulary + 1), [])  # common tokens are numbered first

    @property
    def used(self) -> int:
        """A small corpus needs only the first rows."""
        return self.size if self.is_whole else int(self.rows.max()) + 1

    def add_words(self, documents: Iterable[np.ndarray], keep: bool) -> Tensor:
        """Give rows to these documents' commonest tokens. Returns each row's log frequency.

        With `keep`, a token that has a row keeps it.
        """
        counts = np.zeros(len(self.rows))
        for tokens in documents:
            np.add.at(counts, tokens, 1)
        rows = self.rows.cpu().numpy()
        self._choose(counts, np.argsort(rows)[(rows == 0).sum() :].tolist() if keep else [])
        by_row = np.bincount(self.rows.cpu().numpy(), counts, self.size) + 0.5
        return torch.from_numpy(np.log(by_row / by_row.sum()))

    def to_rows(self, _: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        """A forward pre-hook for an embedding of `size` rows."""
        return (self.rows[arguments[0]],)

    def _choose(self, counts: np.ndarray, kept: list[int]) -> None:
        if self.is_whole:
            return
        order = np.argsort(-counts, kind="stable")
        enough = np.searchsorted(counts[order].cumsum(), _COVERED * counts.sum()) + 1
        common = [*dict.fromkeys([*kept, *self.always, *order[:enough].tolist()])][: self.size - 1]
        if common == kept:
            return
        rows = np.zeros(len(counts), dtype=np.int64)
        rows[common] = np.arange(1, len(common) + 1)
        rare = (counts + counts[rows == 0].mean() / 4 + 1e-9) * (rows == 0)
        self.rows.copy_(torch.from_numpy(rows))
        self.log_shares.copy_(torch.from_numpy(np.log(np.where(rows, 1, rare / rare.sum()))))
