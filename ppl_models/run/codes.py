"""`Run.embed`: the posterior of the document's own latent, with exactly one row for each input."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.config import MatrixConfig
from ppl_models.data.corpus import Corpus, as_corpus, listed
from ppl_models.data.document import Document
from ppl_models.data.joining import Sources
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted, warn
from ppl_models.infer.check.sites import guide_takes_particles
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.structure import step_texts, structure_of
from ppl_models.infer.traces import Moments, guide_moments, is_flat, run_sites
from ppl_models.protocol import Model, attribute_of, kind_of, offered, one_pass_of, optional_method
from ppl_models.run.config import settings_of
from ppl_models.run.documents import kept_by, lengths_of
from ppl_models.run.groups import without_padding
from ppl_models.run.latents import draws_for, seeded_by


class Inputs(NamedTuple):
    """What a model keeps of some inputs, and whose each kept document or piece is."""

    documents: list[Any]  # one for each input, with its pieces joined. An empty one has no text
    kept: Any
    owners: np.ndarray  # for each of `kept`, its input's place

    @property
    def sources(self) -> Sources:
        """Those of `kept`, which are the inputs that have something to read."""
        return Sources(np.unique(self.owners, return_inverse=True)[1], np.arange(len(self.owners)))


class Codes(NamedTuple):
    """A site's moments, [inputs, dimensions]. Where nothing is read, they are the prior's."""

    site: str
    mean: np.ndarray
    variance: np.ndarray


def inputs_of(model: Model, data: Any) -> Inputs:
    """Nothing is left out: a long text has several pieces, and an empty one has none."""
    filter_by_length = optional_method(model, "filter_by_length")
    if settings_of(model).reading is not MatrixConfig and not isinstance(data, Corpus):
        data = listed(data, "texts") if filter_by_length or isinstance(data, str) else list(data)
    if not takes_documents(model, data):
        kept = kept_by(model, data)
        return Inputs(
            list(range(len(kept)) if isinstance(kept, Vectors) else kept),
            kept,
            np.arange(len(kept)),
        )
    corpus = as_corpus(data)
    items = list(corpus)
    if not isinstance(data, Corpus) and corpus.skipped:
        blanks = (Document("", row=skip.row) for skip in corpus.skipped)
        items = sorted([*items, *blanks], key=lambda each: each.row)
    sources = Corpus._of(items).sources
    documents, numbers = sources.documents(items), sources.numbers.tolist()
    title = "" if filter_by_length else None  # a model may want one, but its guide reads none
    numbered = Corpus._of(
        _at_row(items[at], numbers[at], title) for at in sources.order if items[at].text
    )
    if filter_by_length and numbered:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Split ")  # the pieces are joined again
            numbered = filter_by_length(numbered)
    elif numbered:
        numbered = kept_by(model, numbered)
    return Inputs(documents, numbered, numbered.rows)


def takes_documents(model: Model, data: Any) -> bool:
    """A model of one's own may be written for strings, or for other items."""
    if settings_of(model).reading is MatrixConfig:
        return False
    if isinstance(data, Corpus) or optional_method(model, "filter_by_length") or not len(data):
        return True
    try:
        example = next((each for each in data if isinstance(each, str)), data[0])
        collated(model, [example], device_of(model))
    except AttributeError:  # a string has no `text`
        return any(isinstance(each, str) for each in data)
    return False


def _at_row(document: Document, row: int, title: str | None) -> Document:
    copy = replace(document, row=row, title=title if document.title is None else document.title)
    copy.encodings.update(document.encodings)
    return copy


@torch.no_grad()
def codes_of(model: Model, guide: Any, inputs: Inputs, seed: int) -> Codes:
    if guide is None:
        guide = offered(model, "embed")  # a program that samples the code, in a guide's place
    if guide is None:
        raise InputError(
            f"This needs a guide, and the run of {kind_of(model)} has none. If it has a custom "
            "one, pass --guide FILE.py:Class, or load(path, guide=Class)."
        )
    guide = one_pass_of(guide)
    kept, owners, size = inputs.kept, inputs.owners, len(inputs.documents)
    with evaluating(model, guide, seed):
        first = kept[:1] if len(kept) else [Document("A text.", "")]  # for the site's size
        site, dimensions, is_exact = _survey(model, guide, first)
        moments = np.zeros((2, len(kept), dimensions))
        for places, found in _moments(model, guide, kept, site, is_exact, seed):
            moments[:, places] = torch.stack([*found]).reshape(2, len(places), -1).cpu().numpy()
        sources, lengths = inputs.sources, lengths_of(model, kept)
        is_read = np.bincount(owners, minlength=size) > 0
        mean, variance = np.zeros((2, size, dimensions))
        mean[is_read] = sources.mean(moments[0], lengths)
        variance[is_read] = sources.variance(moments[1] ** 2, lengths)
        for at in np.flatnonzero(~is_read):
            mean[at], variance[at] = _prior(model, inputs.documents[at], site)
    if unread := int((~is_read).sum()):
        warn(
            f"{unread:,} of {counted(size, 'text')} had nothing that the model can read. Such a "
            "text keeps its row, with the prior in place of a posterior."
        )
    return Codes(site, mean, variance)


def embed(model: Model, guide: Any, data: Any, seed: int) -> np.ndarray:
    return codes_of(model, guide, inputs_of(model, data), seed).mean.astype(np.float32)


def _survey(model: Model, guide: Any, documents: Any) -> tuple[str, int, bool]:
    """The site, its size, and whether one run of the guide gives its moments exactly."""
    batch = collated(model, documents, device_of(model, guide))
    sites, structure = run_sites(guide, batch), structure_of(guide, batch)
    shapes = {name: structure.sites[name].shape for name in structure.names("latent", "document")}
    names = [name for name, shape in shapes.items() if len(shape) <= 2]
    with suppress(InputError):  # the model may read a field that these texts lack
        shared = structure_of(model, batch).names("latent", "corpus")
        names = [n for n in names if n not in shared and not sites[n]["infer"].get("is_auxiliary")]
    if (chosen := attribute_of(model, "code_site", "")) in sites:
        names = [chosen]
    if not names:
        raise InputError("This takes a site with one vector for each document, and there is none.")
    own, is_exact = sites[names[0]], False
    with suppress(NotImplementedError):
        is_exact = bool(own["fn"].variance.isfinite().all()) and is_flat(sites)
    return str(names[0]), own["value"].numel(), is_exact and names[0] == next(iter(sites))


def _moments(
    model: Model, guide: Any, kept: Any, site: str, is_exact: bool, seed: int
) -> Iterator[tuple[list[int], Moments]]:
    device, structure, vectorized = device_of(model, guide), None, False
    for places in without_padding(model, kept) if is_exact else ([at] for at in range(len(kept))):
        batch = collated(model, documents := kept.take(places), device)
        if is_exact:
            distribution = run_sites(guide, batch)[site]["fn"]
            yield places, Moments(distribution.mean, distribution.variance.sqrt())
            continue
        if structure is None:
            structure, vectorized = structure_of(guide, batch), guide_takes_particles(guide, batch)
        draws = draws_for(len(step_texts(guide, batch, structure)[0]))
        with seeded_by(documents[0], seed, device):  # the same draws as in `Run.posterior`
            found = guide_moments(guide, batch, draws, vectorized)[site]
        yield places, found


def _prior(model: Model, document: Document, site: str) -> tuple[Any, Any]:
    blank = Document("", document.title or "", document.fields)
    try:
        prior = run_sites(model, collated(model, [blank], device_of(model)))[site]["fn"]
        moments: tuple[Tensor, ...] = (prior.mean, prior.variance)
    except (InputError, KeyError, NotImplementedError):  # no prior, or it reads a missing field
        return 0.0, 1.0
    mean, variance = (each.flatten().cpu().numpy() for each in moments)
    return mean, variance
