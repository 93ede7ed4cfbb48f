"""Which elements of a site exist. `.mask()`, `poutine.mask` and `obs_mask` all mean the same."""

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor

from ppl_models.distributions.masked import innermost, is_masked, layers_of, own_mask
from ppl_models.infer.traces import Site, Sites


def has_mask(site: Site) -> bool:
    return site["mask"] is not None or is_masked(site["fn"])


def mask_of(site: Site) -> Tensor:
    """False where it is masked. Its dimensions are the value's, without the last that no mask can
    divide, such as a Dirichlet's."""
    distribution, value = site["fn"], site["value"]
    shape = torch.broadcast_shapes(value.shape, distribution.batch_shape + distribution.event_shape)
    whole = len(innermost(distribution).event_shape)
    masks = [
        (own_mask(layer, value.device), layer)
        for layer in layers_of(distribution)
        if isinstance(layer, MaskedDistribution)
    ]
    if site["mask"] is not None:
        masks.append((torch.as_tensor(site["mask"], device=value.device), distribution))
    found = torch.ones(shape[: len(shape) - whole], dtype=torch.bool, device=value.device)
    for mask, layer in masks:
        found = found & extended(mask, mask.dim() + len(layer.event_shape) - whole)
    return found


def element_mask(site: Site) -> Tensor:
    """`mask_of`, for each of the value's numbers."""
    mask, event = mask_of(site), innermost(site["fn"]).event_shape
    return extended(mask, mask.dim() + len(event)).expand(mask.shape + event)


def extended(mask: Tensor, dims: int) -> Tensor:
    """With dimensions of size 1 on its right, so that it has this many."""
    return mask.reshape(mask.shape + (1,) * (dims - mask.dim()))


def masked_unlike(model: Sites, guide: Sites) -> list[str]:
    """The guide's sites of which other elements exist than of the model's."""
    shared = (name for name, site in guide.items() if name in model and not site["is_observed"])
    return [
        name
        for name in shared
        if (has_mask(model[name]) or has_mask(guide[name]))
        and (element_mask(model[name]) != element_mask(guide[name])).any()
    ]


def existing(values: Tensor, mask: Tensor, first: int = 0) -> Tensor | None:
    """One document's values without the masked ones, or None if all are.

    The dimensions along which the mask varies, and those before them, become one. The mask begins
    at the dimension `first` of the values.
    """
    while mask.dim() and (mask == mask[..., :1]).all() and mask.shape[-1]:
        mask = mask[..., 0]
    if not mask.dim():
        return values if mask else None
    return values[(slice(None),) * first + (mask,)]
