"""Which documents can go through a model together, without changing one another's results."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ppl_models.data.document import blocks
from ppl_models.errors import InputError
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.sites import DOES_NOT_BROADCAST
from ppl_models.infer.corpus_sites import corpus_faults, varying_with_the_batch
from ppl_models.infer.float64 import computing_as, scoring_dtype
from ppl_models.infer.mode import collated, device_of
from ppl_models.infer.structure import Structure
from ppl_models.infer.terms import log_joint
from ppl_models.infer.traces import (
    Guide,
    documents_dim,
    documents_plate,
    is_factor,
    is_in,
    latents_of,
    no_guide,
    run_sites,
    values_of,
)
from ppl_models.isolation import tensors_in
from ppl_models.protocol import Model, optional_method
from ppl_models.seeding import seeded

_AT_ONCE = 64  # documents


def places_by_count(counts: Iterable[Hashable]) -> dict[Any, list[int]]:
    places = defaultdict(list)
    for at, count in enumerate(counts):
        places[count].append(at)
    return places


def without_padding(model: Model, kept: Any, most: int = 1024) -> Iterator[list[int]]:
    """Batches of documents with one number of sentences, so that a guide need not know padding.

    Each has about `most` sentences at the most.
    """
    if (count := optional_method(model, "sentence_count")) is None:
        yield from ([at] for at in range(len(kept)))  # nothing shows which documents are alike
        return
    for sentences, places in places_by_count(map(count, kept)).items():
        yield from blocks(places, max(1, min(_AT_ONCE, most // sentences)))


def independent_groups(model: Model, guide: Guide, kept: Any, most: int) -> Iterator[list[int]]:
    """Documents of one shape, whose batch the model is seen to score as it scores each alone.

    A `collate` may sort them, for one, or a model may centre its batch. Those stay alone.
    """
    device = device_of(model, guide)
    singles = (collated(model, [each], device) for each in kept)
    shapes = (tuple(each.shape for each in tensors_in(batch)) for batch in singles)
    for places in places_by_count(shapes).values():
        for group in blocks(places, most):
            if len(group) > 1 and _are_independent(model, guide, [kept[at] for at in group]):
                yield group
            else:
                yield from ([at] for at in group)


@torch.no_grad()
def _are_independent(model: Model, guide: Guide, documents: Sequence[Any]) -> bool:
    device = device_of(model, guide)
    try:
        with seeded(0, device):
            batch = collated(model, documents, device)
            sites, q = run_sites(model, batch), latents_of(run_sites(guide, batch))
            plate, q = documents_plate(sites), {k: site for k, site in q.items() if k in sites}
            dims = {k: documents_dim(site, plate) for k, site in q.items() if is_in(plate, site)}
            singles = [collated(model, [each], device) for each in documents]
            with computing_as(scoring_dtype(sites)):
                together, alone = torch.add(*log_joint(model, batch, values := values_of(q))), []
                for at, single in enumerate(singles):
                    own = {name: values[name].narrow(dim, at, 1) for name, dim in dims.items()}
                    alone.append(torch.add(*log_joint(model, single, values | own)))
                return torch.allclose(together, torch.cat(alone), 1e-6, 1e-4, equal_nan=True)
    except DOES_NOT_BROADCAST:  # it takes one at a time
        return False


def two_batches(model: Model, guide: Guide, kept: Any) -> list[Any]:
    """They differ in their size, and in their documents if there are several."""
    device = device_of(model, guide)
    return [collated(model, kept.take(places), device) for places in ([0], [len(kept) - 1] * 2)]


def require_documents_apart(model: Model, guide: Guide, kept: Any, structure: Structure) -> None:
    """For scores and posteriors: all that belongs to a document lies in the plate, and only that.

    `structure` is the model's on one document.
    """
    require_plate_of(1, structure.plate.size)
    if not (structure.names("latent", "corpus") or structure.names("observed", "corpus")):
        return
    plate, batches = structure.plate, two_batches(model, guide, kept)
    with seeded(0, device_of(model, guide)):
        if faults := [*corpus_faults(guide or no_guide, plate, *batches)]:
            raise GuideError(faults)
        varying = varying_with_the_batch(model, plate, *batches)
    if factors := [name for name, site in varying.items() if is_factor(site)]:
        raise InputError(
            f'"{factors[0]}" is computed from the batch, but outside the documents\' plate, so no '
            "document's score could count it. Move it inside, with a value for each document. If "
            "it is only a penalty for training, move it to the guide, with the opposite sign."
        )


def require_plate_of(documents: int, size: int) -> None:
    if size != documents:
        raise InputError(
            f"The model's plate has the size {size} for a batch of {documents}. Its sites "
            'belong in pyro.plate("documents", n), where n counts the documents. To from_pyro, '
            "pass that plate's name as plate."
        )
