"""The guide's posterior for each document of a corpus."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_models.data.batch import unpadded_groups
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import in_mode
from ppl_models.infer.moments import Moments, guide_moments
from ppl_models.infer.traces import Guide, run_sites
from ppl_models.models.priors import MixturePrior
from ppl_models.runs.abilities import ModelsVectors, TakesGuides, require, require_guide
from ppl_models.runs.vectors import component_shares
from ppl_models.seeding import seeded

_BATCH_SIZE = 16
_DRAWS = 128


@dataclass(frozen=True, repr=False)
class Posterior:
    """In the order of `corpus`, which holds the documents that the model kept.

    z_t: `mean` and `scale` (a standard deviation), each [documents, global_dim].
    z: the same, each a list with one [sentences, local_dim] tensor for each document.
    """

    corpus: Corpus
    z_t: Moments
    z: Moments

    def __repr__(self) -> str:
        sentences = counted(sum(map(len, self.z.mean)), "sentence")
        return f"<Posterior of {counted(len(self.corpus), 'document')} and {sentences}>"


def posterior(model: Any, guide: Guide | None, texts: Texts, seed: int) -> Posterior:
    corpus = require(model, TakesGuides).keep(texts)
    require_guide(guide)
    found: dict[str, list[Any]] = {"z_t": [None] * len(corpus), "z": [None] * len(corpus)}
    with in_mode(model, guide, training=False), seeded(seed, model.device):
        for indices, batch in _unpadded(model, corpus):
            moments = guide_moments(guide, batch, _DRAWS)
            for site, slots in found.items():
                for index, mean, scale in zip(indices, *moments[site], strict=True):
                    slots[index] = (mean.cpu(), scale.cpu())
    z_t, z = (map(list, zip(*slots, strict=True)) for slots in found.values())
    return Posterior(corpus, Moments(*map(torch.stack, z_t)), Moments(*z))


@torch.no_grad()
def clusters(model: Any, guide: Guide | None, texts: Texts, seed: int) -> Tensor:
    if isinstance(model, ModelsVectors):
        return component_shares(model, guide, texts, seed)
    prior = getattr(model, "global_prior", None)
    if not isinstance(prior, MixturePrior):
        raise InputError("This model has no clusters. Build or train it with the setting clusters.")
    corpus = model.keep(texts)
    shares = torch.zeros(len(corpus), len(prior.loc))
    with in_mode(model, guide, training=False), seeded(seed, model.device):
        for indices, batch in _unpadded(model, corpus):
            z_t = run_sites(require_guide(guide), batch, _DRAWS)["z_t"]["value"]
            shares[indices] = prior.responsibilities(z_t).mean(0).cpu()
    return shares


def _unpadded(model: Any, corpus: Corpus) -> Iterator[tuple[list[int], Any]]:
    for indices in unpadded_groups([model.sentence_count(each) for each in corpus], _BATCH_SIZE):
        yield indices, model.collate([corpus[i] for i in indices])
