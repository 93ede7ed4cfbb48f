"""Does a document's posterior depend on what it should not?"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.modules.batchnorm import _BatchNorm

from ppl_models.errors import first_line
from ppl_models.infer.check.density import differ
from ppl_models.infer.check.faults import Fault, GuideError
from ppl_models.infer.mode import collated, device_of, map_tensors
from ppl_models.infer.traces import (
    Guide,
    Program,
    Sites,
    documents_plate,
    latents_of,
    log_density,
    run_sites,
    values_of,
)
from ppl_models.protocol import optional_method

_DRAWS = 8


@torch.no_grad()
def company_faults(
    model: Program, guide: Guide, batch: Any, documents: Sequence[Any] | None
) -> Iterator[Fault]:
    """The same latents of a document are scored in several batches, and must score the same."""
    documents = getattr(batch, "documents", None) if documents is None else documents
    size = documents_plate(run_sites(guide, batch)).size
    if documents is None and _rows(batch, [0], size) is None:
        return
    count = optional_method(model, "sentence_count") or (lambda _: 0)
    order = sorted(range(size), key=lambda at: 0 if documents is None else count(documents[at]))
    short, long = order[0], order[-1]

    def batch_of(places: list[int]) -> Any:
        if documents is None:
            return _rows(batch, places, size)
        return collated(model, [documents[at] for at in places], device_of(model, guide))

    def changes(one: list[int], other: list[int]) -> bool:
        """For their first document, as they are and reversed: an RNN looks only one way."""
        return any(
            _changes_at(at, guide, batch_of(one[::step]), batch_of(other[::step]))
            for at, step in ((0, 1), (-1, -1))
        )

    try:
        if changes([long], [long]):
            yield Fault(
                "density",
                "The guide's density for a document changes from call to call, also in evaluation "
                "mode. Use nn.Dropout, which that mode turns off, and draw only with pyro.sample.",
            )
        # In each pair of batches, the first document has the same padding.
        elif changes([long], [long, long]) or any(
            changes([one, other, other], [one, one, other])
            for one, other in ((short, long), (long, short))
        ):
            yield Fault(
                "documents",
                "The guide's result for a document depends on the others in its batch. Look for a "
                "mean, softmax or reshape over the documents, or an RNN without batch_first.",
            )
        elif changes([short], [short, long]) or changes([long], [long, short]):
            yield Fault(
                "padding",
                "The guide's result for a document depends on its padding, so it trains on "
                "another bound than it is scored by. Keep what batch.sentence_mask hides out of "
                "its features, and draw z from a Padded or a MarkovChain.",
            )
    except (RuntimeError, ValueError, IndexError) as error:
        fault = Fault(
            "shape",
            f"The guide fails on a batch of another size ({first_line(error)}). Take the numbers "
            "of documents and sentences from the batch, and give squeeze a dimension.",
        )
        raise GuideError([fault]) from error


def _rows(batch: Any, places: list[int], size: int) -> Any:
    """Some rows of a tensor, or of each in a tuple or dict of them. None for any other batch."""
    parts = [*batch.values()] if type(batch) is dict else batch if type(batch) is tuple else [batch]
    if not all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part in parts):
        return None
    return map_tensors(lambda part: part[places], batch)


def _changes_at(at: int, guide: Guide, narrow: Any, wide: Any) -> bool:
    """Whether q(latents | x) differs between two batches, for the document at this place."""
    drawn = latents_of(run_sites(guide, narrow, _DRAWS))
    given = values_of(latents_of(run_sites(guide, wide, _DRAWS)))
    padding: Tensor | float = 0.0
    if given.keys() != drawn.keys():
        return False  # its sites vary with the batch, so their densities do not compare
    for name, value in values_of(drawn).items():
        given[name] = given[name].clone()
        if value.shape[2:] == given[name].shape[2:]:
            given[name][:, at] = value[:, at]
            continue
        given[name][:, at, : value.shape[2]] = value[:, at]
        added = given[name][:, at, value.shape[2] :]  # padded sentences, if any
        padding += Normal(0.0, 1.0).log_prob(added).flatten(1).sum(1)
    before = log_density(run_sites(guide, narrow, _DRAWS, given=values_of(drawn)))[:, at]
    after = log_density(run_sites(guide, wide, _DRAWS, given=given))[:, at] - padding
    return differ(after, before, drawn.values())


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
    one, other = (values_of(latents_of(run_sites(guide, batch, _DRAWS))) for _ in range(2))
    names = list(prior)
    for at, name in enumerate(names):
        for later in names[at + 1 :]:
            if list(one).index(later) > list(one).index(name):
                continue
            first, second = (
                run_sites(guide, batch, _DRAWS, given=given)[name]
                for given in (one, one | {later: other[later]})
            )
            if differ(log_density({name: first}), log_density({name: second}), [first]):
                yield Fault(
                    "dependency",
                    f'The guide\'s "{name}" depends on "{later}", against the model\'s order, so '
                    "the closed-form KL does not hold. fit and our objectives use Monte Carlo. "
                    "Pyro's TraceMeanField_ELBO would be silently wrong: use Trace_ELBO, or draw "
                    f'"{name}" first.',
                )
