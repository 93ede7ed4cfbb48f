"""`from_pyro`: the model and the guide of an `SVI` script, as two ordinary modules."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.utils.data import default_collate

from ppl_models.distributions.masked import innermost
from ppl_models.errors import InputError, first_line
from ppl_models.infer.check.faults import TIED
from ppl_models.infer.parameters import OwnsItsParameters
from ppl_models.infer.structure import refuse_messenger
from ppl_models.infer.traces import (
    DOCUMENTS,
    Program,
    Site,
    Sites,
    documents_plate,
    plates_of,
    sample_sites,
)

Collate = Callable[[list[Any]], Any]

_MISFIT = re.compile(r"inside (pyro\.)?plate\(", re.IGNORECASE)  # in Pyro's errors about shapes


def from_pyro(
    model: Program,
    guide: Program | None,
    *,
    plate: str | None = None,
    collate: Collate | None = None,
) -> tuple["PyroModel", "PyroGuide | None"]:
    """Make a model and a guide that every tool takes, from the two that you give to Pyro's `SVI`.

    What they register by `pyro.param` and `pyro.module` becomes the new modules' own, when they are
    first called. A `pyro.param` starts from the value that Pyro's store has for it now, and the
    store is not changed. A `pyro.module` is trained in place. To load a run, call this again and
    pass its results to `load`.

    Args:
        model: A function, a method or a module. It takes a batch, and one that is a tuple or a list
            is unpacked into its arguments. To get another guide for a model that this function has
            made, pass that model.
        guide: Its guide, or None if the model has no latents for one.
        plate: The name of the plate that has the batch's documents. If not given, it is the
            outermost plate around the last observed site.
        collate: Makes a batch from a list of documents. The default is torch's `default_collate`.

    Returns:
        The model and the guide. The method `params()` of each gives its values of `pyro.param`.

    Examples:
        >>> def coin(x):
        ...     bias = pyro.sample("bias", pyro.distributions.Beta(1.0, 1.0))
        ...     with pyro.plate("tosses", len(x)):
        ...         pyro.sample("x", pyro.distributions.Bernoulli(bias), obs=x)
        >>> def belief(x):
        ...     positive = pyro.distributions.constraints.positive
        ...     counts = pyro.param("counts", torch.ones(2), constraint=positive)
        ...     pyro.sample("bias", pyro.distributions.Beta(*counts))
        >>> pair = ppl.from_pyro(coin, belief, plate="tosses")
        >>> list(ppl.fit(*pair, torch.ones(50), steps=3).guide.params())
        ['counts']
    """
    for role, program in (("model", model), ("guide", guide)):
        if isinstance(program, type) or not (
            callable(program) or (role, program) == ("guide", None)
        ):
            raise InputError(f"The {role} is what SVI takes, such as vae.{role}, not {program!r}.")
    refuse_messenger(guide)
    if isinstance(model, PyroModel) and (plate or collate):
        raise InputError("This model is from from_pyro, and has its plate and its collate already.")
    is_wrapped = isinstance(model, PyroModel)
    wrapped: Any = model if is_wrapped else PyroModel(model, plate, collate or default_collate)
    return wrapped, None if guide is None else PyroGuide(guide, wrapped)


class PyroModel(OwnsItsParameters):
    """It owns all that its program registers, even if the guide registers that too."""

    def __init__(self, program: Program, plate: str | None, collate: Collate) -> None:
        super().__init__(program)
        self.plate, self._collate = plate, collate

    def collate(self, documents: list[Any]) -> Any:
        try:
            return self._collate(documents)
        except (RuntimeError, TypeError) as error:
            if self._collate is not default_collate:
                raise
            raise InputError(
                f"These documents cannot simply be stacked ({error}). Give from_pyro a collate, "
                "which makes the program's arguments from a list of documents."
            ) from error

    def call(self, batch: Any) -> Any:
        with _AsDocuments(self.plate):
            return self.program(*_arguments(batch))

    @contextmanager
    def first_call(self) -> Iterator[None]:
        try:
            with poutine.trace() as tracer:
                yield
        except (TypeError, AttributeError) as error:
            error.add_note(
                "from_pyro calls a program with what collate makes of some documents. Only a tuple "
                "or a list is unpacked. Bind other arguments with functools.partial."
            )
            raise
        self.plate = _plate_among(sample_sites(tracer.trace), self.plate)


class PyroGuide(OwnsItsParameters):
    def __init__(self, program: Program, model: PyroModel) -> None:
        super().__init__(program, partner=model)

    def call(self, batch: Any) -> Any:
        try:
            with _AsDocuments(self.partner.plate):
                return self.program(*_arguments(batch))
        except ValueError as error:
            if not _MISFIT.search(reason := first_line(error)):
                raise
            raise InputError(f"The guide does not fit this batch. {reason}. {TIED}") from error

    @contextmanager
    def first_call(self) -> Iterator[None]:
        with poutine.trace() as tracer:
            yield
        if not isinstance(poutine.unwrap(self.program), AutoGuide):
            return
        for name, site in sample_sites(tracer.trace).items():
            is_automatic = isinstance(innermost(site["fn"]), Delta)
            if is_automatic and any(each.name == DOCUMENTS for each in plates_of(site)):
                raise InputError(
                    f'An AutoGuide has parameters for the "{name}" '
                    "of each document of one batch, so it is tied to that batch. Write a guide "
                    "that computes that latent's distribution from the document, with a network. "
                    "An AutoGuide can serve the latents outside the plate, if poutine.block hides "
                    "the others from it."
                )


def _arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def _plate_among(sites: Sites, wanted: str | None) -> str | None:
    """The name of the documents' plate. A `wanted` one has been renamed already."""
    names = dict.fromkeys(each.name for site in sites.values() for each in plates_of(site))
    if wanted is not None and DOCUMENTS not in names:
        raise InputError(
            f'The model has no site in a plate "{wanted}". It has the plates {list(names)}. The '
            "documents need one that is entered by `with`, and not by a loop."
        )
    found = documents_plate(sites)
    return wanted or (found and found.name)


class _AsDocuments(Messenger):
    """Give the plate of this name the one by which every tool knows the documents."""

    def __init__(self, plate: str | None) -> None:
        super().__init__()
        self.plate = plate
        self.names = {} if plate is None else {DOCUMENTS: plate, plate: DOCUMENTS}

    def _pyro_sample(self, site: Site) -> None:
        if site_is_subsample(site) and self.plate in (None, site["name"]):
            if site["value"] is None and site["fn"].subsample_size not in (None, site["fn"].size):
                raise InputError(
                    f'The plate "{site["name"]}" draws a subsample of its own, and each tool gives '
                    "the program a batch already. Leave out subsample_size, and give the plate the "
                    "size of the batch. fit knows the size of the corpus."
                )
            site["stop"] = True  # an autoguide would have the model replay its first batch's plate
        site["cond_indep_stack"] = tuple(
            frame._replace(name=self.names.get(frame.name, frame.name))
            for frame in site["cond_indep_stack"]
        )
