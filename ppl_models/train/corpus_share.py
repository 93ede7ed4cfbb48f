"""A batch's part of the corpus's objective."""

from collections.abc import Sequence
from typing import NamedTuple

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from ppl_models.infer.traces import Site


class CorpusLevel(NamedTuple):
    """The name of the documents' plate, how many documents train, and the latents outside it."""

    plate: str
    size: int
    latents: Sequence[str]


class CorpusShare(Messenger):
    """Around any objective, it makes the losses of an epoch's batches add up to the corpus's.

    Each document counts once, whatever its plate says of subsampling. A site outside the plate
    belongs to all documents, so a batch of this many `documents` carries its share of that site.
    """

    def __init__(self, corpus: CorpusLevel, documents: int) -> None:
        super().__init__()
        self.plate, self.share = corpus.plate, documents / corpus.size

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site):
            return
        frame = next((each for each in site["cond_indep_stack"] if each.name == self.plate), None)
        if frame is None:
            site["scale"] = site["scale"] * self.share
        elif frame.size != frame.full_size:
            site["scale"] = site["scale"] * frame.size / frame.full_size
