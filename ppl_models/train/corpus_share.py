"""A batch's part of the corpus's objective."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from ppl_models.infer.traces import Site


class CorpusLevel(NamedTuple):
    """What lies outside the documents' plate.

    Attributes:
        plate: That plate's name.
        size: How many documents train. It matters only if some site lies outside.
        latents: The names of those outside it.
        weighed: The sites outside it of which the program itself gives a batch its share.
    """

    plate: str
    size: int = 1
    latents: Sequence[str] = ()
    weighed: Collection[str] = ()


class CorpusShare(Messenger):
    """Around any objective, it makes the losses of an epoch's batches add up to the corpus's.

    Each document counts once, whatever its plate says of subsampling. A site outside the plate
    belongs to all documents, so a batch of this many `documents` carries its share of that site.
    """

    def __init__(self, corpus: CorpusLevel, documents: int) -> None:
        super().__init__()
        self.plate, self.weighed, self.share = corpus.plate, corpus.weighed, documents / corpus.size

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site):
            return
        frame = next((each for each in site["cond_indep_stack"] if each.name == self.plate), None)
        if frame is None and site["name"] not in self.weighed:
            site["scale"] = site["scale"] * self.share
        elif frame is not None and frame.size != frame.full_size:
            site["scale"] = site["scale"] * frame.size / frame.full_size
