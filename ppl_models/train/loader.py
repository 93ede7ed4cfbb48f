"""A stage's data, in the order of its steps."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from ppl_models.errors import InputError
from ppl_models.seeding import derive_seed

_POOL = 32  # batches that are sorted by length together


class Loader(NamedTuple):
    """Groups of documents, each of which has a length and can be sliced.

    Attributes:
        epoch: From a seed, one epoch's groups. The result has a length, and can be iterated.
        valid: The groups to validate on.
        typical_tokens: The tokens of a group, on average. The loss is divided by it.
        collate: Makes a group's batch.
        token_count: The tokens of a group and its batch, by which the loss is reported.
    """

    epoch: Callable[[int], Any]
    valid: Sequence[Any]
    typical_tokens: float
    collate: Callable[[Any], Any]
    token_count: Callable[[Any, Any], int] = lambda _, batch: batch.token_count

    def from_step(self, start: int, steps_per_epoch: int, seed: int) -> Iterator[Any]:
        """Each step's group, without end."""
        first, done = divmod(start, steps_per_epoch)
        for number in count(first):
            yield from islice(self.epoch(derive_seed(seed, "epoch", number)), done, None)
            done = 0


def shuffled_groups(lengths: Sequence[int] | np.ndarray, size: int, seed: int) -> list[np.ndarray]:
    """One epoch: every index once, in groups of similar length, which need little padding."""
    if size < 1:
        raise InputError(f"A batch has at least one document, not {size}.")
    random = np.random.default_rng(seed % 2**63)
    order, sizes = random.permutation(len(lengths)), np.asarray(lengths)
    groups = []
    for pool in np.split(order, range(size * _POOL, len(order), size * _POOL)):
        by_length = pool[np.argsort(sizes[pool], kind="stable")]
        groups += np.split(by_length, range(size, len(pool), size))
    return [groups[index] for index in random.permutation(len(groups))]


def random_groups(documents: Any, size: int, seed: int) -> list[Any]:
    """One epoch, for a model that does not group its documents itself."""
    groups = shuffled_groups(np.zeros(len(documents)), size, seed)
    groups.sort(key=lambda group: len(group) == 1 and size > 1)
    if size > 1 and len(groups) > 1 and len(groups[-1]) == 1:  # BatchNorm cannot train on one
        groups[-2:] = [np.concatenate(groups[-2:])]
    return [documents.take(group) for group in groups]
