"""The baselines' batches, whose size follows from the length of the texts."""

from collections.abc import Iterator
from typing import Any

from ppl_models.run.job import TrainingJob
from ppl_models.train.loader import Loader


def loader_of(job: TrainingJob, tokens: int) -> Loader:
    """Batches of the job's size if one is set, or else of about this many tokens."""
    return job.loader(job.config.batch_size or job.batch_size_for(tokens))


def some_batches(loader: Loader, tokens: int) -> Iterator[Any]:
    for group in loader.epoch(0):
        yield (batch := loader.collate(group))
        if (tokens := tokens - batch.token_count) <= 0:
            return
