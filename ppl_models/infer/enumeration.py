"""Sum a model's enumerated sites out, for each document, with Pyro's variable elimination."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pyro
from pyro import poutine
from pyro.distributions import Categorical, OneHotCategorical
from pyro.infer import infer_discrete
from pyro.ops import packed
from pyro.ops.contract import contract_tensor_tree
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.nn.functional import one_hot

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
    is_in,
    run_sites,
    values_of,
)


def is_enumerated(site: Site) -> bool:
    return site["infer"].get("_enumerate_dim") is not None and not site["is_observed"]


def with_enumerated(model: Program, names: Collection[str]) -> Program:
    """The model, where these sites too ask to be enumerated."""

    def setting(site: Site) -> dict[str, str]:
        return {"enumerate": "parallel"} if site["name"] in names else {}

    return poutine.infer_config(model, setting) if names else model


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
        if not is_in(plate, sites[name]):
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
    sizes[plate.name] = plate.size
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
    hot = [name for name in names if type(sites[name]["fn"]) is OneHotCategorical]
    if shaped := [name for name in names if sites[name]["fn"].event_shape and name not in hot]:
        raise InputError(
            f'Pyro cannot draw the enumerated site "{shaped[0]}" from its posterior, since it has '
            "an event shape. Sample a Categorical, and make the value from that."
        )
    idle = [
        name
        for name, site in sites.items()
        if isinstance(site["fn"], PlannedLikelihood) and not depends_on_enumeration(site)
    ]
    program = poutine.block(_ByIndex(hot)(pyro.condition(model, dict(given))), hide=idle)
    program = infer_discrete(in_particles(program, particles), first_available_dim=-1 - MOST_PLATES)
    drawn = values_of(run_sites(program, batch))
    for name in hot:
        drawn[name] = _one_hot(drawn[name], sites[name]["fn"])
    shapes = run_sites(model, batch, particles, given)
    return {name: drawn[name].reshape(shapes[name]["value"].shape) for name in names}


class _ByIndex(Messenger):
    """The handlers around this one see each of these one-hot sites as a Categorical."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names

    def _pyro_sample(self, site: Site) -> None:
        if site["name"] in self.names and isinstance(site["fn"], OneHotCategorical):
            by_index = Categorical(logits=site["fn"].logits)
            index = pyro.sample(site["name"], by_index, infer=site["infer"])
            site["value"], site["stop"] = _one_hot(index, site["fn"]), True


def _one_hot(index: Tensor, distribution: OneHotCategorical) -> Tensor:
    return one_hot(index, distribution.event_shape[0]).to(distribution.logits)
