"""The baselines' batches, whose size follows from the length of the texts."""

from collections.abc import Iterator
from typing import Any

from ppl_models.run.job import TrainingJob
from ppl_models.train.loader import Loader

_COUNTED = 1024  # documents
_BATCH_SIZES = (4, 64)


def loader_of(job: TrainingJob, tokens: int, fixed: bool = True) -> Loader:
    """Batches of about this many tokens, or of the job's batch size if one is set and `fixed`."""
    some = job.split.training[:: -(-len(job.split.training) // _COUNTED)]
    fitting = round(tokens * len(some) / sum(map(job.model.token_count, some)))
    size = job.config.batch_size if fixed else None
    return job.loader(size or min(max(fitting, _BATCH_SIZES[0]), _BATCH_SIZES[1]))


def some_batches(loader: Loader, tokens: int) -> Iterator[Any]:
    for group in loader.epoch(0):
        yield (batch := loader.collate(group))
        if (tokens := tokens - batch.token_count) <= 0:
            return
