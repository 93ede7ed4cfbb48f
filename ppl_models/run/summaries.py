"""From a site's draws to a `Posterior`'s entry: moments, one document's part, and its steps."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_models.infer.families import families_of, stem_and_number
from ppl_models.infer.masks import existing, has_mask, mask_of
from ppl_models.infer.traces import (
    Site,
    is_derived,
    plates_of,
    site_moments,
    value_moments,
    without_particles,
)
from ppl_models.run.posterior import Latent, Weights


class Drawn(NamedTuple):
    """One site's draws and moments, with those of any masked elements."""

    latent: Latent
    mask: Tensor | None
    site: Site


class Own(NamedTuple):
    """What was drawn for one document. `steps` are their texts, if one site has them all."""

    sites: dict[str, Drawn]
    steps: list[str]
    weights: Weights | None = None


def summarised(
    sites: Sequence[Site],
    count: int,
    vectorized: bool,
    ess: float | None = None,
    shape: torch.Size | None = None,
) -> Drawn:
    """Of one site, from a run with `count` particles or from that many runs.

    Args:
        ess: That of resampled chains, or None for independent draws.
        shape: That of one draw. A `pyro.deterministic` site needs it, since it may not broadcast.
    """
    site = sites[0]

    def stacked(parts: list[Tensor]) -> Tensor:
        return without_particles(site, parts[0]) if vectorized else torch.stack(parts)

    if shape is not None and is_derived(site):
        values = torch.stack([each["value"] for each in sites]).reshape(-1, *shape)
        values = values.expand(count, *shape)  # one that depends on no latent has no particles
        return Drawn(Latent(*value_moments(values), values), None, site)
    values = stacked([each["value"] for each in sites])
    mask = stacked([*map(mask_of, sites)]).any(0) if has_mask(site) else None
    if site["fn"].has_enumerate_support:
        return Drawn(_of_states(site, values), mask, site)
    moments = site_moments(site) if vectorized and ess is None else value_moments(values)
    mean, scale = (each.reshape(values.shape[1:]) for each in moments)
    if ess is not None:  # Bessel's correction, for that many independent draws
        scale = scale * (ess / max(ess - 1, 1)) ** 0.5
    return Drawn(Latent(mean, scale, values), mask, site)


def _of_states(site: Site, values: Tensor) -> Latent:
    states, event = site["fn"].enumerate_support(expand=False), site["fn"].event_shape
    is_state = values.unsqueeze(-1 - len(event)) == states.reshape(len(states), *event)
    shares = (is_state.flatten(-len(event)).all(-1) if event else is_state).float().mean(0)
    return Latent(shares, (shares * (1 - shares)).sqrt(), values)


def of_document(sites: Mapping[str, Drawn], plate: Any, at: int, draws: int) -> dict[str, Drawn]:
    """The document at this place of the batch, on the CPU. With no `plate`, sites stay whole."""

    def own(values: Tensor, site: Site, first: int = 0) -> Tensor:
        if plate is not None and is_derived(site):
            values = values.squeeze(first)  # such a site's batch is of one document
        elif plate is not None:
            values = values.select(first + plate.dim - min(e.dim for e in plates_of(site)), at)
        return values.to("cpu", copy=True)

    return {
        name: Drawn(
            Latent(own(mean, site), own(scale, site), own(values[:draws], site, 1)),
            None if mask is None else own(mask, site),
            {},
        )
        for name, ((mean, scale, values), mask, site) in sites.items()
    }


def collected(
    documents: Sequence[Own], known: Collection[str] = (), is_corpus: bool = False
) -> tuple[dict[str, Latent], list[list[str]], list[str]]:
    """Each site or family over all documents, their steps' texts, and the names of those sites
    that have a vector for each step."""
    shapes = {k: each.latent.draws.shape for own in documents for k, each in own.sites.items()}
    families = families_of(shapes, known)
    entries = [_entries(own.sites, families) for own in documents]
    if is_corpus:
        return entries[0], [], []
    numbered = [family for name, family in families.items() if family != name]
    steps = [own.steps for own in documents]
    if numbered and not any(steps):
        first = (own.get(numbered[0]) for own in entries)
        steps = [[""] * (0 if each is None else len(each.mean)) for each in first]
    sites, by_step = {}, []
    for name in dict.fromkeys(families.values()):
        each: list[Any] = [own.get(name) for own in entries]
        mean, scale, draws = ([one and one[at] for one in each] for at in range(3))
        sizes = [None if one is None else one.shape[1:] for one in draws]
        sites[name], least = Latent(mean, scale, draws), 1 if name in numbered else 2
        if [size[0] if size and len(size) >= least else None for size in sizes] == [
            *map(len, steps)
        ]:
            by_step.append(name)
        elif None not in sizes and len({*sizes}) == 1:
            sites[name] = Latent(torch.stack(mean), torch.stack(scale), torch.stack(draws, 1))
    return sites, steps if any(steps) else [], by_step


def _entries(sites: Mapping[str, Drawn], families: Mapping[str, str]) -> dict[str, Latent]:
    """One document's, without what is masked. A family's steps are stacked by their numbers."""
    members: dict[str, list[Drawn]] = defaultdict(list)
    for name in sorted(sites, key=stem_and_number):
        members[families[name]].append(sites[name])
    found = {}
    for family in dict.fromkeys(families[name] for name in sites):
        latent, mask, _ = members[family][0] if family in sites else _stacked(members[family])
        if mask is not None:
            latent = Latent(*map(existing, latent, [mask] * 3, (0, 0, 1)))
        if latent.draws is not None:
            found[family] = latent
    return found


def _stacked(steps: Sequence[Drawn]) -> Drawn:
    mean, scale, draws = zip(*(each.latent for each in steps), strict=True)
    latent = Latent(torch.stack(mean), torch.stack(scale), torch.stack(draws, 1))
    if not (masks := [each.mask for each in steps if each.mask is not None]):
        return Drawn(latent, None, {})
    whole = torch.ones_like(masks[0])
    return Drawn(latent, torch.stack([whole if e.mask is None else e.mask for e in steps]), {})
