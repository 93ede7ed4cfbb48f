"""What `fit` must know of the sites and the weights that belong to no single batch."""

from collections.abc import Callable
from typing import Any

import pyro
import torch

from ppl_models.infer.corpus_sites import outside, weighed_by_the_pair
from ppl_models.infer.mode import evaluating, modules_among
from ppl_models.infer.structure import Structure
from ppl_models.infer.traces import Guide, no_guide, run_sites
from ppl_models.protocol import Model
from ppl_models.run.groups import two_batches
from ppl_models.train.corpus_share import CorpusLevel


@torch.no_grad()
def corpus_level(
    model: Model, guide: Guide | None, batch: Any, structure: Structure, training: Callable[[], Any]
) -> CorpusLevel:
    """`training` gives the documents. It is called only if some site lies outside their plate."""
    plate, pair = structure.plate, (model, guide or no_guide)
    with evaluating(model, guide, 0), pyro.get_param_store().scope():
        if not any(outside(plate, run_sites(each, batch)) for each in pair):
            return CorpusLevel(plate.name)
        documents = training()
        weighed = weighed_by_the_pair(*pair, plate, *two_batches(model, guide, documents))
    return CorpusLevel(plate.name, len(documents), structure.names("latent", "corpus"), weighed)


def learns_from_every_document(guide: Guide | None, structure: Structure, size: int) -> bool:
    """Then a few held-out ones would choose worse weights than the last.

    That holds for the posterior of a latent of the corpus, and for a guide with parameters for each
    of the `size` documents, which its plate's subsample picks out.
    """
    plate, weights = structure.plate, modules_among(guide).parameters()
    is_indexed = plate.full_size == size != plate.size
    has_rows = is_indexed and any(size in weight.shape for weight in weights)
    return has_rows or bool(structure.names("latent", "corpus"))
