"""A stage's data, in the order of its steps."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from ppl_models.seeding import derive_seed


class Feed(NamedTuple):
    """Lists of documents. The model's `collate` makes batches of them."""

    epoch: Callable[[int], Any]  # from a seed; it has a length, and can be iterated
    valid: Sequence[Any]
    typical_tokens: float  # in a batch, on average
    size: Callable[[Any], int] = len  # of a list
    cut: Callable[[Any, slice], Any] = operator.getitem

    def from_step(self, start: int, steps_per_epoch: int, seed: int) -> Iterator[Any]:
        """Each step's list, without end."""
        first, done = divmod(start, steps_per_epoch)
        for number in count(first):
            groups = self.epoch(derive_seed(seed, "epoch", number))
            yield from islice(groups, done * (number == first), None)
