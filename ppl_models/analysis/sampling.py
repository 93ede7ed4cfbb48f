"""What the diagnostics share: a run's batches, with its guide's draws and the prior at those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.corpus import Corpus
from ppl_models.distributions.by_sentence import by_sentence
from ppl_models.errors import InputError, counted
from ppl_models.infer.check import require_valid
from ppl_models.infer.mode import evaluating, in_mode
from ppl_models.infer.traces import Site, Sites, exactly, run_sites
from ppl_models.runs.abilities import HasChain, require, require_guide
from ppl_models.runs.posterior import seeded_by
from ppl_models.runs.run import Run
from ppl_models.seeding import sample_places

LEVELS = ("z_t", "z")


class Mean(NamedTuple):
    """Over documents, with its standard error."""

    value: float
    se: float

    @classmethod
    def of(cls, values: Any) -> "Mean":
        values = np.asarray(values, dtype=float)
        return cls(float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5))

    def __str__(self) -> str:
        digits = 1 if self.se >= 0.5 else 2
        return f"{self.value:z.{digits}f} ± {self.se:.{digits}f}"

    def exceeds(self, least: float) -> bool:
        return self.value > max(least, 2 * self.se)


def kept_documents(run: Run, texts: Any, least: int) -> Any:
    """Those that the model takes. A guide that would give wrong numbers is refused."""
    documents = require(run.model, HasChain).keep(texts)[:]
    if len(documents) < least:
        raise InputError(f"This takes {counted(least, 'document')} or more, not {len(documents)}.")
    with in_mode(run.model, require_guide(run.guide), training=False):
        require_valid(run.model, run.guide, run.model.collate(documents[:1]))
    return documents


@contextmanager
def studying(run: Run, seed: int) -> Iterator[None]:
    with torch.no_grad(), evaluating(run.model, run.guide, seed):
        yield


def q_and_p(run: Run, documents: Any, draws: int, seed: int) -> Iterator[tuple[Sites, Sites]]:
    """For each document, the guide's sites and the model's at those values.

    Until the next is asked for, random numbers come from the document's own stream.
    """
    for document in documents:
        with seeded_by(document, seed, run.model.device):
            q = run_sites(run.guide, batch := run.model.collate([document]), draws)
            given = {name: q[name]["value"] for name in LEVELS}
            yield q, run_sites(run.model, batch, draws, given)


def some_of(documents: Any, most: int, seed: int) -> tuple[list[int], Any]:
    """A seeded sample, with its places."""
    places = sample_places(len(documents), most, seed).tolist()
    chosen = [documents[at] for at in places]
    return places, Corpus(chosen) if isinstance(documents, Corpus) else chosen


def sentence_log_probs(site: Site) -> Tensor:
    """[documents, sentences], averaged over draws. NaN if the site has no term for each."""
    each = by_sentence(site["fn"], value := site["value"])
    terms = torch.full_like(value[..., 0], torch.nan) if each is None else each.log_prob(value)
    return exactly(terms).mean(0)
