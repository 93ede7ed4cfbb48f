"""The guide's posterior for each document of a corpus."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import in_mode
from ppl_models.infer.moments import Moments, guide_moments
from ppl_models.infer.terms import Guide
from ppl_models.runs.abilities import HasLatents, require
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


def require_guide(guide: Guide | None) -> Guide:
    if guide is None:
        raise InputError(
            "A posterior needs the guide: pass --guide FILE.py:Class, or load(path, guide=Class)."
        )
    return guide


def posterior(model: Any, guide: Guide | None, texts: Texts, seed: int) -> Posterior:
    corpus = require(model, HasLatents).keep(texts)
    require_guide(guide)
    by_sentences = defaultdict(list)  # no padding, so a guide need not know of it
    for index, document in enumerate(corpus):
        by_sentences[len(model.decoder.tokenizer.encoding(document).token_breaks)].append(index)
    found: dict[str, list[Any]] = {"z_t": [None] * len(corpus), "z": [None] * len(corpus)}
    with in_mode(guide, training=False), seeded(seed, model.device):
        for alike in by_sentences.values():
            for at in range(0, len(alike), _BATCH_SIZE):
                indices = alike[at : at + _BATCH_SIZE]
                moments = guide_moments(guide, model.collate([corpus[i] for i in indices]), _DRAWS)
                for site, slots in found.items():
                    for index, mean, scale in zip(indices, *moments[site], strict=True):
                        slots[index] = (mean.cpu(), scale.cpu())
    z_t, z = (map(list, zip(*slots, strict=True)) for slots in found.values())
    return Posterior(corpus, Moments(*map(torch.stack, z_t)), Moments(*z))
