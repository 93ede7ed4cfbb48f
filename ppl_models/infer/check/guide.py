"""`check_guide`: find the faults that would make a guide train badly or give wrong numbers."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import nn

from ppl_models.data.corpus import Corpus
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, warn
from ppl_models.infer.check.density import (
    gradient_faults,
    inverse_faults,
    nan_faults,
    rescoring_faults,
    rsample_faults,
    stein_faults,
)
from ppl_models.infer.check.dependence import (
    batch_norm_faults,
    batches_from,
    company_faults,
    order_faults,
)
from ppl_models.infer.check.faults import WARNINGS, Fault, GuideError, Kind
from ppl_models.infer.check.sites import (
    mask_faults,
    model_faults,
    sharing_faults,
    site_faults,
    takes_particles,
)
from ppl_models.infer.corpus_sites import corpus_faults
from ppl_models.infer.masks import has_mask
from ppl_models.infer.mode import (
    device_of,
    follow,
    in_mode,
    modules_among,
    own_parameters,
    without_cudnn,
    without_registering,
)
from ppl_models.infer.precision import remembering
from ppl_models.infer.smc import require_sequential
from ppl_models.infer.structure import refuse_messenger, structure_of
from ppl_models.infer.terms import Draw, closed_form_kls
from ppl_models.infer.traces import (
    Guide,
    Program,
    Sites,
    enumerating,
    latents_of,
    no_guide,
    run_sites,
    sample_sites,
    values_of,
)
from ppl_models.isolation import make_ordinary, ordinary_batch
from ppl_models.protocol import optional_method
from ppl_models.seeding import seeded


@dataclass(frozen=True, repr=False)
class GuideReport:
    """What `check_guide` found.

    Attributes:
        closed_form: For each site, whether its KL is in closed form, and not by Monte Carlo.
        smc: Whether the estimator "smc" takes the pair.
        vectorized: Whether the pair broadcasts over particles. If not, it is scored more slowly.
        warnings: The faults that do not make its numbers wrong.
    """

    closed_form: dict[str, bool]
    smc: bool
    vectorized: bool
    warnings: list[Fault]

    def __repr__(self) -> str:
        kl = ", ".join(
            f"{name} {'in closed form' if closed else 'by Monte Carlo'}"
            for name, closed in self.closed_form.items()
        )
        lines = [f"The guide passes. KL: {kl}. SMC {'takes' if self.smc else 'does not take'} it."]
        if not self.vectorized:
            lines.append("The pair does not broadcast, so particles are taken one at a time.")
        return "\n".join(lines + [f"- {fault.message}" for fault in self.warnings])


def check_guide(
    model: Program, guide: Guide, batch: Any, *, documents: Sequence[Any] | None = None
) -> GuideReport:
    """Find the faults that would make a guide train badly or give wrong numbers.

    It runs no decoder unless the guide does, and leaves the weights and the random stream as they
    were.

    Args:
        model: A Pyro model with its sites in the documents' plate.
        guide: Any callable of one batch.
        batch: A few documents from `model.collate`, with different numbers of sentences if they
            have any.
        documents: Those that the batch was made of, for the check that they do not affect one
            another. A batch of ours, or one of plain tensors, does not need them.

    Returns:
        A report with `closed_form` for each site, whether `smc` takes the pair, whether it is
        `vectorized`, and the `warnings`: faults that leave the numbers right.

    Raises:
        GuideError: It names each other fault, with its fix.

    Examples:
        >>> ppl.check_guide(model, guide, batch)  # doctest: +ELLIPSIS
        The guide passes. KL: ... in closed form. SMC takes it.
    """
    return checked(model, no_guide if guide is None else guide, batch, documents, allowed=())


def checked(
    model: Program,
    guide: Guide,
    batch: Any,
    documents: Sequence[Any] | None,
    allowed: Collection[Kind],
) -> GuideReport:
    if isinstance(guide, type) or not callable(guide):
        raise InputError("A guide is a callable of one batch, such as MeanField(model).")
    refuse_messenger(guide)
    _refuse(sharing_faults(model, guide))
    batch = ordinary_batch(batch)
    with _undisturbed(model, guide, batch):
        with in_mode(model, guide, training=True):
            prior, q = _sound(model, guide, batch)
            faults = [*rsample_faults(q), *gradient_faults(guide, batch)]
        is_amortised = not isinstance(guide, AutoGuide)  # an autoguide knows one batch alone
        with in_mode(model, guide, training=False):
            vectorized = takes_particles(model, guide, batch)
            no_inverse = list(inverse_faults(guide, batch))
            faults += [*batch_norm_faults(guide), *no_inverse]
            structure = structure_of(model, batch)
            batch_of = batches_from(model, guide, batch, documents, structure.plate.size)
            if vectorized and not no_inverse:
                faults += stein_faults(guide, batch)
            if is_amortised and not no_inverse:  # these score the guide's draws again
                with _shaken(guide):
                    if batch_of is not None:
                        if structure.names("latent", "corpus"):
                            batches = batch_of([0]), batch_of([-1, -1])
                            _refuse(corpus_faults(guide, structure.plate, *batches))
                        faults += company_faults(guide, batch_of, structure.plate)
                    faults += order_faults(prior, guide, batch)
            takes_smc = _takes_smc(model, guide, batch, vectorized)
            closed = _closed_forms(model, guide, batch)
    _refuse(each for each in faults if each.kind not in {*WARNINGS, *allowed})
    harmless = [each for each in faults if each.kind in WARNINGS]
    for fault in harmless:
        warn(fault.message)
    forms: dict[str, bool] = {}
    for name in prior:
        family = structure.sites[name].family
        forms[family] = forms.get(family, True) and name in closed
    return GuideReport(forms, takes_smc, vectorized, harmless)


@torch.no_grad()
def _closed_forms(model: Program, guide: Guide, batch: Any) -> Collection[str]:
    trace = pyro.poutine.trace(guide).get_trace(batch)
    replayed = run_sites(pyro.poutine.replay(enumerating(model), trace), batch)
    draw = Draw(replayed, latents_of(sample_sites(trace)))
    return closed_form_kls(draw.latents, draw.guide)


def require_valid(model: Program, guide: Guide | None, batch: Any) -> bool:
    """The quick checks, of what would make a likelihood wrong. The pair is in evaluation mode.

    Returns whether it can take many particles at once.
    """
    with _undisturbed(model, guide, batch):
        _sound(model, no_guide if guide is None else guide, batch)
        return takes_particles(model, no_guide if guide is None else guide, batch)


@torch.no_grad()
def require_masks_alike(
    model: Program, guide: Guide, batch: Any, larger: Callable[[], Any]
) -> None:
    """A few documents may have nothing masked, so a pair with masks is tried on more."""
    latents = (latents_of(run_sites(program, batch)) for program in (model, guide))
    if any(has_mask(site) for sites in latents for site in sites.values()):
        q = latents_of(run_sites(guide, batch := larger()))
        _refuse(mask_faults(run_sites(model, batch, given=values_of(q)), q))


@torch.no_grad()
def _sound(model: Program, guide: Guide, batch: Any) -> tuple[Sites, Sites]:
    """The model's latent sites that the guide samples, at a draw of the guide, and the guide's."""
    _refuse(model_faults(model, batch))
    _refuse(site_faults(model, guide, batch))
    q = latents_of(run_sites(guide, batch))
    _refuse(nan_faults(q))
    replayed = run_sites(model, batch, given=values_of(q))
    prior = {name: site for name, site in replayed.items() if name in q}
    _refuse(mask_faults(prior, q))
    _refuse([*rescoring_faults(q, "guide's"), *rescoring_faults(prior, "model's")])
    return prior, q


def _refuse(faults: Iterable[Fault]) -> None:
    if found := list(faults):
        raise GuideError(found)


@torch.no_grad()
def _takes_smc(model: Program, guide: Guide, batch: Any, vectorized: bool) -> bool:
    try:
        require_sequential(model, guide, batch, vectorized)
    except InputError:
        return False
    return True


@contextmanager
def _undisturbed(model: Program, guide: Guide, batch: Any) -> Iterator[None]:
    """A fixed stream of its own, and running statistics put back afterwards."""
    if isinstance(batch, Corpus | Vectors) or (
        isinstance(batch, list) and optional_method(model, "keep")
    ):
        raise InputError("This takes a batch, not documents. Make one with model.collate.")
    follow(model, guide)
    make_ordinary(modules := modules_among(model, guide))
    buffers = [(buffer, buffer.clone()) for buffer in modules.buffers()]
    with (
        seeded(0, device_of(model, guide)),
        pyro.validation_enabled(False),  # so that a fault is there to be seen, and named
        torch.enable_grad(),
        own_parameters(*modules),
        without_registering(model, guide),
        remembering(),
        without_cudnn(),  # whose RNNs round to TF32, by the batch's shape
    ):
        try:
            yield
        finally:
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)


@contextmanager
def _shaken(guide: Guide) -> Iterator[None]:
    """A layer that starts at zero would hide all that comes before it."""
    weights = guide.parameters() if isinstance(guide, nn.Module) else []
    zeros = [weight.data for weight in weights if weight.requires_grad and not weight.any()]
    for weight in zeros:
        weight.normal_(std=0.1 / weight.shape[-1] ** 0.5 if weight.dim() else 0.1)
    try:
        yield
    finally:
        for weight in zeros:
            weight.zero_()
