"""Sum a model's enumerated sites out, for each document, with Pyro's variable elimination."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import pyro
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.ops import packed
from pyro.ops.contract import contract_tensor_tree
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.errors import InputError
from ppl_models.infer.traces import (
    MOST_PLATES,
    PARTICLES,
    Program,
    Site,
    Sites,
    asks_for_enumeration,
    enumerating,
    in_particles,
    plates_of,
    run_sites,
)


def is_enumerated(site: Site) -> bool:
    return site["infer"].get("_enumerate_dim") is not None and not site["is_observed"]


def depends_on_enumeration(site: Site) -> bool:
    """Whether its density has a value for each state of an enumerated site."""
    event = len(site["fn"].event_shape)
    return max(len(site["fn"].batch_shape), site["value"].dim() - event) > MOST_PLATES


def summed_out(sites: Sites, groups: Sequence[Sequence[str]], plate: Any) -> list[Tensor]:
    """For each group of sites, its log-density given the groups before it, [..., documents].

    Args:
        sites: The scored sites of a model under `enumerating`.
        groups: The names of all those that depend on the enumerated ones.
    """
    enumerated = [name for name, site in sites.items() if is_enumerated(site)]
    trace = Trace()
    for name in (*enumerated, *(name for group in groups for name in group)):
        if plate.name not in [each.name for each in plates_of(sites[name])]:
            raise InputError(
                f'"{name}" is outside the plate {plate.name}, so it cannot be summed out.'
            )
        trace.add_node(name, **sites[name])
    trace.pack_tensors()
    # By the chain rule. The first total is 0 unless a mask has left some states with no prior.
    totals = [_log_sum(trace, names := enumerated, plate)]
    totals += [_log_sum(trace, names := [*names, *group], plate) for group in groups]
    return [later - earlier for earlier, later in pairwise(totals)]


def _log_sum(trace: Trace, names: Sequence[str], plate: Any) -> Tensor:
    """The log of the sum, over all enumerated states, of the product of these sites' densities."""
    tree: OrderedDict[frozenset[str], list[Any]] = OrderedDict()
    symbols, sizes = trace.plate_to_symbol, dict[str, int]()
    for site in map(trace.nodes.__getitem__, names):
        frames = [each for each in site["cond_indep_stack"] if each.vectorized]
        sizes |= {each.name: each.size for each in frames}
        term = packed.scale_and_mask(
            site["packed"]["unscaled_log_prob"], mask=site["packed"]["mask"]
        )
        tree.setdefault(frozenset(symbols[each.name] for each in frames), []).append(term)
    dims = {dim for terms in tree.values() for term in terms for dim in term._pyro_dims}
    contracted = contract_tensor_tree(tree, dims - {*symbols.values()})
    kept = [name for name in (PARTICLES, plate.name) if name in sizes]
    total: Any = 0
    for term in (term for terms in contracted.values() for term in terms):
        # Whatever else is left is an inner plate, such as one of words.
        order = [term._pyro_dims.index(symbols[n]) for n in kept if symbols[n] in term._pyro_dims]
        shape = [sizes[name] if symbols[name] in term._pyro_dims else 1 for name in kept]
        total = total + term.movedim(order, [*range(len(order))]).reshape(*shape, -1).sum(-1)
    return total.expand([sizes[name] for name in kept])


def draw_enumerated(
    model: Program, batch: Any, particles: int | None, given: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Draws of the enumerated sites from their exact posterior, given the other latents."""
    sites = run_sites(enumerating(pyro.condition(model, dict(given))), batch, particles)
    names = [name for name, site in sites.items() if asks_for_enumeration(site)]
    if not names:
        return {}
    if shaped := [name for name in names if sites[name]["fn"].event_shape]:
        raise InputError(
            f'Pyro cannot draw the enumerated site "{shaped[0]}" from its posterior, since it has '
            "an event shape. Sample a Categorical, and then apply one_hot."
        )
    idle = [
        name
        for name, site in sites.items()
        if isinstance(site["fn"], PlannedLikelihood) and not depends_on_enumeration(site)
    ]
    program = in_particles(poutine.block(pyro.condition(model, dict(given)), hide=idle), particles)
    drawn = run_sites(infer_discrete(program, first_available_dim=-1 - MOST_PLATES), batch)
    shapes = run_sites(model, batch, particles, given)
    return {name: drawn[name]["value"].reshape(shapes[name]["value"].shape) for name in names}
