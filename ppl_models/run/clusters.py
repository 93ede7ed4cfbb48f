"""`Run.clusters`: which component of a mixture prior each document is from."""

from contextlib import suppress
from typing import Any

import torch
from pyro.distributions import MixtureSameFamily
from torch import Tensor

from ppl_models.data.corpus import sources_of
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.structure import sampled_latents
from ppl_models.infer.traces import (
    Guide,
    no_guide,
    run_sites,
    values_of,
)
from ppl_models.protocol import Model, one_pass_of
from ppl_models.run.documents import kept_by, lengths_of
from ppl_models.run.latents import FOR_MOMENTS, seeded_by
from ppl_models.seeding import seeded

_VECTORS_AT_ONCE, _VECTOR_DRAWS = 256, 16


def clusters(model: Model, guide: Guide | None, data: Any, seed: int) -> Tensor:
    kept = kept_by(model, data)
    by_piece = clusters_by_piece(model, guide, kept, seed)
    joined = sources_of(kept).mean(by_piece.double().numpy(), lengths_of(model, kept))
    return torch.from_numpy(joined).to(by_piece)


@torch.no_grad()
def clusters_by_piece(model: Model, guide: Guide | None, kept: Any, seed: int) -> Tensor:
    device, found, guide = device_of(model, guide), [], one_pass_of(guide)
    of_vectors = isinstance(kept, Vectors)
    with evaluating(model, guide, seed):
        sampled_latents(model, guide, collated(model, kept[:1], device))
        for group in kept.parts(_VECTORS_AT_ONCE) if of_vectors else ([each] for each in kept):
            with seeded(None, device) if of_vectors else seeded_by(group[0], seed, device):
                draws = _VECTOR_DRAWS if of_vectors else FOR_MOMENTS
                found.append(responsibilities(model, guide, collated(model, group, device), draws))
    return torch.cat(found).cpu()


@torch.no_grad()
def mixture_prior(model: Model, kept: Any, site: str) -> MixtureSameFamily | None:
    """The prior of this site for the first document, if that is a mixture."""
    with evaluating(model, None, 0), suppress(InputError):  # it may read a field that is not given
        prior = run_sites(model, collated(model, kept[:1], device_of(model)))[site]["fn"]
        return prior if isinstance(prior, MixtureSameFamily) else None
    return None


@torch.no_grad()
def responsibilities(model: Model, guide: Guide | None, batch: Any, draws: int) -> Tensor:
    """[documents, components]: of the model's mixture prior, averaged over the guide's draws."""
    given = values_of(run_sites(guide or no_guide, batch, draws))
    for name, site in run_sites(model, batch, draws, given).items():
        if isinstance(prior := site["fn"], MixtureSameFamily) and name in given:
            value = site["value"].unsqueeze(-1 - len(prior.event_shape))
            joint = prior.component_distribution.log_prob(value) + prior.mixture_distribution.logits
            return joint.softmax(-1).mean(0)
    raise InputError("This model has no clusters. Build or train it with the setting clusters.")
