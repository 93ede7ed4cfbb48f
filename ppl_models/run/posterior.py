"""The guide's posterior for each document, at every site."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pyro.distributions import MixtureSameFamily
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.data.corpus import Corpus
from ppl_models.data.items import digest_of
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.sites import model_faults, takes_particles
from ppl_models.infer.enumeration import draw_enumerated
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.traces import (
    Guide,
    Site,
    Sites,
    asks_for_enumeration,
    latents_of,
    no_guide,
    plates_of,
    run_sites,
    run_trace,
    sample_sites,
    site_moments,
    value_moments,
    values_of,
)
from ppl_models.run.config import SamplingConfig
from ppl_models.run.job import sampled_latents
from ppl_models.run.protocol import Model, kept_by, kind_of
from ppl_models.run.views import Shown
from ppl_models.seeding import derive_seed, seeded

FOR_MOMENTS = 128  # draws
_VECTORS_AT_ONCE, _VECTOR_DRAWS = 256, 16


class Latent(NamedTuple):
    """`scale` is a standard deviation. `draws` has one more dimension, in front.

    For a discrete site with a few states, `mean` has the probability of each of its states.
    """

    mean: Any
    scale: Any
    draws: Any


@dataclass(frozen=True, repr=False)
class Posterior(Shown):
    """A `Latent` for each site, as `posterior["theta"]` or `posterior.theta`.

    A site of one shape for all documents has tensors, such as a mean of [documents, dim]. Any
    other has lists with a tensor for each document, such as [sentences, dim], or None where a
    document lacks the site. Draws with the same index were drawn together.

    Attributes:
        corpus: The documents that the model kept, whose order everything has.
        sites: The guide's sites, then the model's enumerated and deterministic ones.
        sentences: Each document's, as text, if the batch has sentences.
        by_sentence: The names of the sites that have a vector for each sentence.
    """

    corpus: Any
    sites: dict[str, Latent]
    sentences: list[list[str]]
    by_sentence: list[str]

    def __getitem__(self, site: str) -> Latent:
        if site not in self.sites:
            raise InputError(f"The site is one of {', '.join(self.sites)}, not {site!r}.")
        return self.sites[site]

    def __getattr__(self, name: str) -> Latent:
        if name in vars(self).get("sites", ()):
            return self.sites[name]
        raise AttributeError(f"This posterior has no site {name}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.sites]

    def __repr__(self) -> str:
        return f"<{self.title}>"

    @property
    def title(self) -> str:
        sentences = f" and {counted(sum(map(len, self.sentences)), 'sentence')}"
        documents = counted(len(self.corpus), "document")
        return f"Posterior of {documents}{sentences * bool(self.by_sentence)}"

    @property
    def by_document(self) -> list[str]:
        """The names of the sites that have one shape for all documents."""
        return [name for name, each in self.sites.items() if isinstance(each.mean, Tensor)]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"The first documents": self.to_pandas().head().iloc[:, :8]}

    def joined(self, site: str) -> Latent:
        """Tensors with a row for each document, or for each sentence of all documents."""
        mean, scale, draws = latent = self[site]
        if site in self.by_sentence:
            return Latent(torch.cat(mean), torch.cat(scale), torch.cat(draws, 1))
        if site not in self.by_document:
            raise InputError(
                f'The shape of "{site}" varies between documents. Use posterior["{site}"].'
            )
        return latent

    def to_pandas(self, site: str | None = None) -> pd.DataFrame:
        """A row for each document or sentence, with the data's other columns.

        Args:
            site: Whose means and scales the table has, if not the first site's.
        """
        site = next(iter(self.sites)) if site is None else site
        latent, labels, fields = self.joined(site), self.labels(site), self.fields()
        numbers = [
            pd.DataFrame(values.reshape(len(values), -1).numpy()).add_prefix(f"{name}_")
            for name, values in (("mean", latent.mean), ("scale", latent.scale))
        ]
        taken = {name for table in (labels, *numbers) for name in table}
        fields = fields.rename(columns=lambda name: f"{name} (data)" if name in taken else name)
        parts = [labels, fields.iloc[labels.index], *numbers]
        return pd.concat([each.reset_index(drop=True) for each in parts], axis=1)

    def to_arviz(self) -> Any:
        """One chain of draws. The sentences of all documents lie end to end."""
        try:
            import arviz
            import xarray
        except ImportError as error:
            raise ImportError('This needs: pip install "ppl-models[arviz]"') from error
        variables, known = {}, {"z_t": ["global_dim"], "z": ["local_dim"]}
        coordinates: dict[str, Any] = {"document": self.labels().row.to_numpy()}
        for site in (*self.by_document, *self.by_sentence):
            draws = self.joined(site).draws[None]
            own = [f"{site}_dim_{number}" for number in range(draws.dim() - 3)]
            own = known.get(site, own) if len(own) == 1 and self.by_sentence else own
            rows = "sentence" if site in self.by_sentence else "document"
            variables[site] = (("chain", "draw", rows, *own), draws)
        for site in self.by_sentence[:1]:
            labels = self.labels(site)
            coordinates["sentence_row"] = ("sentence", labels.row.to_numpy())
            coordinates["sentence_position"] = ("sentence", labels.position.to_numpy())
        dataset = xarray.Dataset(variables, coordinates)
        numbered = {name: range(size) for name, size in dataset.sizes.items() if name != "document"}
        # ArviZ 1 has xarray's DataTree in place of its own InferenceData.
        convert = getattr(arviz, "convert_to_datatree", None) or arviz.convert_to_inference_data
        return convert(dataset.as_numpy().assign_coords(numbered))

    def labels(self, site: str | None = None) -> pd.DataFrame:
        """What each of a site's rows belongs to. The index is its document's place in `corpus`."""
        rows = range(len(self.corpus)) if isinstance(self.corpus, Vectors) else self.corpus.rows
        if site not in self.by_sentence:
            texts = [
                each if isinstance(each, str) else getattr(each, "text", "") for each in self.corpus
            ]
            return pd.DataFrame({"row": rows, "text": texts})
        owners = np.repeat(range(len(rows)), [len(each) for each in self.sentences])
        columns = {
            "row": np.array(rows)[owners],
            "position": [at for each in self.sentences for at in range(len(each))],
            "text": [text for each in self.sentences for text in each],
        }
        return pd.DataFrame(columns, index=owners)

    def fields(self) -> pd.DataFrame:
        """The data's other columns, with any title."""
        if not isinstance(self.corpus, Corpus):
            return pd.DataFrame(index=range(len(self.corpus)))
        titled = self.corpus.has_titles
        rows = ({**({"title": d.title} if titled else {}), **d.fields} for d in self.corpus)
        return pd.DataFrame([{mended(k): mended(v) for k, v in row.items()} for row in rows])


def mended(value: Any) -> Any:
    """JSON can hold half of an emoji, which neither pandas nor a font can."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def seeded_by(document: Any, seed: int, device: torch.device) -> AbstractContextManager[None]:
    """A random stream of the document's own, so that its copies get the same numbers anywhere."""
    return seeded(derive_seed(seed, digest_of(document)), device)


@torch.no_grad()
def posterior(model: Model, guide: Guide | None, data: Any, config: SamplingConfig) -> Posterior:
    kept, device = kept_by(model, data), device_of(model, guide)
    found, sentences = [], list[list[str]]()
    with evaluating(model, guide, None):
        first = collated(model, kept[:1], device)
        vectorized, model_adds = _survey(model, guide, first)
        for document in kept:
            with seeded_by(document, config.seed, device):
                batch = collated(model, [document], device)
                own = _of_one(model, guide or no_guide, batch, config.draws, vectorized, model_adds)
            found.append(own)
            if hasattr(batch, "sentence_mask"):  # vectors have sentences, but no text
                sentences += getattr(batch, "sentences", [[""] * batch.sentence_mask.shape[1]])
    sites, by_sentence = {}, []
    for name in dict.fromkeys(name for own in found for name in own):
        each: list[Any] = [own.get(name) for own in found]
        mean, scale, draws = ([one and one[at] for one in each] for at in range(3))
        shapes = [None if one is None else one.shape[1:] for one in draws]
        counts = [shape[0] if shape and len(shape) > 1 else None for shape in shapes]
        if counts == [*map(len, sentences)]:
            by_sentence.append(name)
        elif None not in shapes and len({*shapes}) == 1:
            sites[name] = Latent(torch.stack(mean), torch.stack(scale), torch.stack(draws, 1))
        sites.setdefault(name, Latent(mean, scale, draws))
    return Posterior(kept, sites, sentences, by_sentence)


def _survey(model: Model, guide: Guide | None, batch: Any) -> tuple[bool, bool]:
    """Whether the pair takes particles, and whether the model has sites to add to the guide's."""
    with seeded(0, device_of(model, guide)):
        trace = run_trace(model, batch)
        is_enumerated = any(map(asks_for_enumeration, sample_sites(trace).values()))
        if not (is_enumerated or latents_of(sample_sites(trace))):
            raise InputError(
                f"A model of the kind {kind_of(model)} has no latents, so no posterior."
            )
        sampled_latents(model, guide, batch)
        for fault in model_faults(model, batch):
            raise GuideError([fault])
        return takes_particles(model, guide or no_guide, batch), is_enumerated or bool(
            _derived(trace)
        )


def _derived(trace: Trace) -> Sites:
    """The sites of `pyro.deterministic`."""
    return {k: s for k, s in trace.nodes.items() if s.get("infer", {}).get("_deterministic")}


def _of_one(
    model: Model, guide: Guide, batch: Any, draws: int, vectorized: bool, model_adds: bool
) -> dict[str, Latent]:
    """For a batch of one document, without the documents' dimension."""
    count, found = max(draws, FOR_MOMENTS), {}
    runs = (
        [run_sites(guide, batch, count)]
        if vectorized
        else [run_sites(guide, batch) for _ in range(count)]
    )
    for name, site in runs[0].items():
        values = site["value"] if vectorized else torch.stack([run[name]["value"] for run in runs])
        moments = site_moments(site) if vectorized else value_moments(values)
        is_categorical = site["fn"].has_enumerate_support
        latent = _summary(site, values, count) if is_categorical else Latent(*moments, values)
        found[name] = (latent, site)
    if model_adds:
        added = [_added_by(model, batch, count if vectorized else None, values_of(q)) for q in runs]
        for name, site in added[0].items():
            values = (
                site["value"] if vectorized else torch.stack([run[name]["value"] for run in added])
            )
            found[name] = (_summary(site, values, count), site)
    return {name: _alone(*each, draws) for name, each in found.items()}


def _added_by(model: Model, batch: Any, particles: int | None, given: dict[str, Tensor]) -> Sites:
    """The enumerated sites, drawn from their exact posterior, and the deterministic ones."""
    drawn = draw_enumerated(model, batch, particles, given)
    trace = run_trace(model, batch, particles, given | drawn)
    return {name: trace.nodes[name] for name in drawn} | _derived(trace)


def _summary(site: Site, values: Tensor, count: int) -> Latent:
    if site["infer"].get("_deterministic"):
        # One that depends on no latent has no dimension of particles.
        values = values if values.shape[:2] == (count, 1) else values.expand(count, *values.shape)
        return Latent(*value_moments(values), values)
    states, event = site["fn"].enumerate_support(expand=False), site["fn"].event_shape
    is_state = values.unsqueeze(-1 - len(event)) == states.reshape(len(states), *event)
    shares = (is_state.flatten(-len(event)).all(-1) if event else is_state).float().mean(0)
    return Latent(shares, (shares * (1 - shares)).sqrt(), values)


def _alone(latent: Latent, site: Site, draws: int) -> Latent:
    """Without the documents' dimension, which has the size 1."""
    plates = plates_of(site)
    is_placed = plates and not site["infer"].get("_deterministic")
    at = plates[0].dim - min(each.dim for each in plates) if is_placed else 0
    parts = (
        latent.mean.squeeze(at),
        latent.scale.squeeze(at),
        latent.draws[:draws].squeeze(at + 1),
    )
    return Latent(*(each.to("cpu", copy=True) for each in parts))


@torch.no_grad()
def clusters(model: Model, guide: Guide | None, data: Any, seed: int) -> Tensor:
    kept, device, found = kept_by(model, data), device_of(model, guide), []
    of_vectors = isinstance(kept, Vectors)
    with evaluating(model, guide, seed):
        sampled_latents(model, guide, collated(model, kept[:1], device))
        for group in kept.parts(_VECTORS_AT_ONCE) if of_vectors else ([each] for each in kept):
            with seeded(None, device) if of_vectors else seeded_by(group[0], seed, device):
                draws = _VECTOR_DRAWS if of_vectors else FOR_MOMENTS
                found.append(responsibilities(model, guide, collated(model, group, device), draws))
    return torch.cat(found).cpu()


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
