"""Share a step's documents out between passes and processes, and add their figures up again."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ppl_models import processes
from ppl_models.data.corpus import Corpus
from ppl_models.train.loader import Loader

Sums = dict[str, Tensor | float]  # each over some documents
_SIZES = ("documents", "tokens")


class MicroBatch(NamedTuple):
    """What one pass takes of a step's documents. `number` is None if that is all of them."""

    documents: Any
    batch: Any
    number: int | None
    counts: bool = True  # False for a copy that only keeps this process in step with the others


def own_micro_batches(group: Any, loader: Loader, most: int | None) -> list[MicroBatch]:
    """This process's parts of the group, each of at most `most` documents."""

    def part(documents: Any, number: int | None, counts: bool = True) -> MicroBatch:
        if isinstance(documents, Corpus):  # a prepared one would read its file at every pass
            documents = Corpus(list(documents))
        return MicroBatch(documents, loader.collate(documents), number, counts)

    size, shares = len(group), processes.count()
    count = min(size, shares * math.ceil(size / (shares * (most or size))))
    if count == 1 and shares == 1:
        return [part(group, None)]
    # Every process takes as many passes, since each pass may exchange weights or gradients.
    numbers = range(shares * math.ceil(count / shares))[processes.own_share()]
    return [part(group[n::count], n) if n < count else part(group[:1], n, False) for n in numbers]


def totals_of(sums: Sequence[Sums], shared: Iterable[str]) -> dict[str, float]:
    """Over these and those of the other processes, all of which have the `shared` names.

    This is where a step waits for its device.
    """
    totals: dict[str, float] = {}
    for name, value in (item for each in sums for item in each.items()):
        totals[name] = totals.get(name, 0.0) + float(value)
    if processes.count() > 1:
        usual = [*shared, *_SIZES]
        others = {name: total for name, total in totals.items() if name not in usual}
        *values, any_others = processes.summed([*(totals.get(k, 0.0) for k in usual), len(others)])
        totals = dict(zip(usual, values, strict=True))
        if any_others:  # the KL of sites that only some documents have
            for name, total in (item for own in processes.gathered(others) for item in own.items()):
                totals[name] = totals.get(name, 0.0) + total
    return totals | {size: round(totals[size]) for size in _SIZES}


def averages(totals: Mapping[str, float]) -> dict[str, float]:
    """`loss`, the true negative ELBO, and `objective` are in nats a token; terms a document."""
    kl = {name: total for name, total in totals.items() if name.startswith("kl_")}
    terms, tokens = {**kl, "reconstruction": totals["reconstruction"]}, max(totals["tokens"], 1)
    return {
        "loss": (sum(kl.values()) - totals["reconstruction"]) / tokens,
        "objective": totals["objective"] / tokens,
        **{name: total / totals["documents"] for name, total in terms.items()},
        **{size: totals[size] for size in _SIZES},
    }
