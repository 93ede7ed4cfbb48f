"""Does a document's posterior depend on what it should not?"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.modules.batchnorm import _BatchNorm

from ppl_models.errors import first_line
from ppl_models.infer.check.density import differ
from ppl_models.infer.check.faults import TIED, Fault, GuideError
from ppl_models.infer.masks import has_mask
from ppl_models.infer.mode import collated, device_of, map_tensors
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
    Sites,
    documents_dim,
    is_in,
    latents_of,
    log_density,
    run_sites,
    values_of,
)
from ppl_models.protocol import optional_method

Batches = Callable[[list[int]], Any]  # makes a batch of the documents at these places


def batches_from(
    model: Program, guide: Guide, batch: Any, documents: Sequence[Any] | None, size: int
) -> Batches | None:
    """From the documents, or else from the rows of a batch of tensors. None for any other batch."""
    documents = getattr(batch, "documents", None) if documents is None else documents
    if documents is not None:
        device, count = device_of(model, guide), optional_method(model, "sentence_count")
        ordered = sorted(documents, key=count or (lambda _: 0))
        return lambda places: collated(model, [ordered[at] for at in places], device)
    parts = [*batch.values()] if type(batch) is dict else batch
    parts = parts if type(parts) in (tuple, list) else [parts]
    if not all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part in parts):
        return None
    return lambda places: map_tensors(lambda part: part[places], batch)


@torch.no_grad()
def company_faults(guide: Guide, batch_of: Batches, plate: Any) -> Iterator[Fault]:
    """The same latents of a document are scored in several batches, and must score the same."""
    short, long = 0, -1

    def changes(one: list[int], other: list[int]) -> bool:
        return _changes(guide, batch_of(one), batch_of(other), plate)

    try:
        if changes([long], [long]):
            yield Fault(
                "density",
                "The guide's density for a document changes from call to call, also in evaluation "
                "mode. Use nn.Dropout, which that mode turns off, and draw only with pyro.sample.",
            )
        # Both batches of each pair have the same padding.
        elif changes([long], [long, long]) or changes([short, long, long], [short, short, long]):
            yield Fault(
                "documents",
                "The guide's result for a document depends on the others in its batch. Look for a "
                "mean, softmax or reshape over the documents, or an RNN without batch_first. "
                + TIED,
            )
        elif changes([short], [short, long]) or changes([long], [long, short]):
            yield Fault(
                "padding",
                "The guide's result for a document depends on its padding, so it trains on "
                "another bound than it is scored by. Keep what batch.sentence_mask hides out of "
                "its features, and draw z from a Padded or a MarkovChain, or mask it.",
            )
    except (RuntimeError, ValueError, IndexError) as error:
        fault = Fault(
            "shape",
            f"The guide fails on a batch of another size ({first_line(error)}). Take the numbers "
            f"of documents and sentences from the batch, and give squeeze a dimension. {TIED}",
        )
        raise GuideError([fault]) from error


def _changes(guide: Guide, narrow: Any, wide: Any, plate: Any) -> bool:
    """Whether some document of one batch has a q(latents | x) that none has in the other.

    The documents' places are not compared, since a `collate` may sort them by length.
    """
    drawn, others = (latents_of(run_sites(guide, each)) for each in (narrow, wide))
    own = [name for name, site in drawn.items() if is_in(plate, site)]
    if not own or not drawn.keys() <= others.keys():
        return False  # its sites vary with the batch, so their densities do not compare

    def log_q(batch: Any, given: dict[str, Tensor]) -> Tensor:
        sites = run_sites(guide, batch, given=given)
        return log_density({k: sites[k] for k in given if is_in(plate, sites[k])}, plate)

    for at, before in enumerate(log_q(narrow, values_of(drawn))):
        given, padding = values_of(others | drawn), 0.0
        for name in own:
            given[name], added = _in_every_place(drawn[name], at, others[name], plate)
            padding = padding + added
        sites = [drawn[name] for name in own]
        if all(differ(after, before, sites) for after in log_q(wide, given) - padding):
            return True
    return False


def _in_every_place(site: Site, at: int, wide: Site, plate: Any) -> tuple[Tensor, Any]:
    """A value for the wide site, in which each document begins as this one of the other site.

    With it comes the log-density that each document's further steps have if they are padding.
    """
    dim, value = documents_dim(site, plate), wide["value"].clone()
    own, rows = site["value"].select(dim, at), value.movedim(dim, 0)
    is_added = torch.ones_like(rows, dtype=torch.bool)
    start = (slice(None), *map(slice, own.shape))
    rows[start], is_added[start] = own, False
    if has_mask(wide) or not is_added.any():
        return value, 0.0
    return value, (Normal(0.0, 1.0).log_prob(rows) * is_added).flatten(1).sum(1)


def batch_norm_faults(guide: Guide) -> Iterator[Fault]:
    parts = guide.named_modules() if isinstance(guide, nn.Module) else []
    if names := [name for name, part in parts if isinstance(part, _BatchNorm)]:
        yield Fault(
            "batch norm",
            f"In training, the guide's {names[0]} makes a document's result depend on the others "
            "in its batch and on their padding, and it can fail on a batch of one. Scoring uses "
            "its running averages, and is right. LayerNorm has none of these faults.",
        )


@torch.no_grad()
def order_faults(prior: Sites, guide: Guide, batch: Any) -> Iterator[Fault]:
    """Does the guide draw a site from one that the model draws after it?"""
    one, other = (values_of(latents_of(run_sites(guide, batch))) for _ in range(2))
    place = {name: at for at, name in enumerate(one)}

    def depends(name: str, on: list[str]) -> bool:
        first, second = (
            run_sites(guide, batch, given=given)[name]
            for given in (one, one | {each: other[each] for each in on})
        )
        return differ(log_density({name: first}), log_density({name: second}), [first])

    names = list(prior)
    for at, name in enumerate(names):
        early = [later for later in names[at + 1 :] if place[later] < place[name]]
        if early and depends(name, early):
            later = next((each for each in early if depends(name, [each])), early[0])
            yield Fault(
                "dependency",
                f'The guide\'s "{name}" depends on "{later}", against the model\'s order, so '
                "the closed-form KL does not hold. fit and our objectives use Monte Carlo. "
                "Pyro's TraceMeanField_ELBO would be silently wrong: use Trace_ELBO, or draw "
                f'"{name}" first.',
            )
            return
