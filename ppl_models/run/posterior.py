"""Each document's posterior at every site, as tensors, tables and ArviZ's data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ppl_models.data.corpus import Corpus, counted_documents, sources_of
from ppl_models.data.joining import Sources
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted
from ppl_models.run.inference_data import inference_data
from ppl_models.run.scores import joined_estimates
from ppl_models.run.views import Shown


class Latent(NamedTuple):
    """`scale` is a standard deviation. `draws` has one more dimension, in front.

    For a discrete site with a few states, `mean` has the probability of each of its states.
    """

    mean: Any
    scale: Any
    draws: Any


class Weights(NamedTuple):
    """Of the annealed chains from which a document's draws were resampled."""

    log_weights: Tensor  # [chains]
    sources: Tensor  # [draws]: the chain of each
    diagnostics: dict[str, Any]


class Observations(NamedTuple):
    """By observed site, with the draws in front. Documents of unequal shapes make a list."""

    observed: dict[str, Any]  # as one draw
    replicas: dict[str, Any]
    log_likelihood: dict[str, Tensor]  # [draws, documents]


@dataclass(frozen=True, repr=False)
class Posterior(Shown):
    """A `Latent` for each site, as `posterior["theta"]` or `posterior.theta`.

    A site of one shape for all documents has tensors, such as a mean of [documents, dim]. Any
    other has lists with a tensor for each document, such as [sentences, dim], or None where a
    document lacks the site. Draws with the same index were drawn together.

    Numbered sites, such as z_1 and z_2, are the steps of one site z. A masked element is left out.
    A latent of the corpus has no dimension for documents.

    Each piece of a long document has latents of its own, and so an entry of its own. `whole` joins
    them, and so do the tables.

    Attributes:
        corpus: The documents that the model kept, whose order everything has.
        sites: The guide's sites, then the model's enumerated and deterministic ones.
        sentences: Each document's, as text, if the batch has sentences.
        by_sentence: The names of the sites that have a vector for each sentence.
        weights: For each document, if the posterior is by annealing. See `diagnostics`.
        lengths: How much each piece counts in its document.
        levels: A word for some sites, such as "global", which names their dimension in ArviZ.
        by_corpus: The names of the sites that all documents share.
        observations: Runs the model at the draws, for `to_arviz`. It is not pickled.
    """

    corpus: Any
    sites: dict[str, Latent]
    sentences: list[list[str]]
    by_sentence: list[str]
    weights: list[Weights] | None = None
    lengths: ArrayLike = 1
    levels: dict[str, str] = field(default_factory=dict)
    by_corpus: list[str] = field(default_factory=list)
    observations: Callable[[], Observations | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"observations": None}  # which holds the model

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
        documents = counted_documents(self.corpus)
        noun = "True posterior" if self.weights else "Posterior"
        return f"{noun} of {documents}{sentences if self.by_sentence else ''}"

    @cached_property
    def sources(self) -> Sources:
        return sources_of(self.corpus)

    @property
    def by_document(self) -> list[str]:
        """The names of the sites that have one shape for all documents."""
        whole = (name for name, each in self.sites.items() if isinstance(each.mean, Tensor))
        return [name for name in whole if name not in self.by_corpus]

    @property
    def diagnostics(self) -> pd.DataFrame | None:
        """For each document's chains: `log_likelihood`, its `se`, `ess`, `pareto_k` and `loose`.

        A guide's posterior has no weights, and so gives None.
        """
        if self.weights is None:
            return None
        return joined_estimates(self.sources, self.piece_diagnostics())

    def piece_diagnostics(self) -> pd.DataFrame:
        """As `diagnostics`, with a row for each piece of a long document."""
        table = pd.DataFrame(each.diagnostics for each in self.weights or ())
        return self.labels()[["row"]].join(table)

    def figures(self) -> dict[str, str]:
        if (table := self.diagnostics) is None or self.weights is None:
            return {}
        chains = len(self.weights[0].log_weights)
        return {"effective sample size": f"{table.ess.median():.1f} of {chains} (the median)"}

    def tables(self) -> dict[str, pd.DataFrame]:
        if not (shown := [*self.by_document, *self.by_sentence, *self.by_corpus]):
            return {}
        site = next(name for name in self.sites if name in shown)
        title = site if site in self.by_corpus else "The first documents"
        return {title: self.to_pandas(site).head().iloc[:, :8]}

    def whole(self) -> "Posterior":
        """This posterior with one entry for each document, however long.

        The latents of a long document's sentences lie end to end. Its own latent is the mean of its
        pieces' by their lengths, as in `Run.embed`. Draws of whole numbers are its longest piece's.
        """
        if not self.sources.has_pieces:
            return self
        places = self.sources.places
        sites = {
            name: self._averaged(name) if name in self.by_document else self._gathered(name)
            for name in self.sites
            if name not in self.by_corpus
        }
        sites |= {name: self[name] for name in self.by_corpus}
        sentences = [
            [text for at in own for text in self.sentences[at]] for own in places if self.sentences
        ]
        kinds: dict[str, Any] = {"levels": self.levels, "by_corpus": self.by_corpus}
        return Posterior(self.corpus.whole(), sites, sentences, self.by_sentence, **kinds)

    def _averaged(self, site: str) -> Latent:
        sources, lengths, latent = self.sources, self.lengths, self[site]
        mean, scale, draws = (each.double().numpy() for each in latent)
        if latent.draws.is_floating_point():
            draws = sources.mean(draws.swapaxes(0, 1), lengths).swapaxes(0, 1)
        else:
            each = np.broadcast_to(lengths, len(self.corpus))
            draws = draws[:, [own[each[own].argmax()] for own in sources.places]]
        joined = (sources.mean(mean, lengths), np.sqrt(sources.variance(scale**2, lengths)), draws)
        pairs = zip(joined, latent, strict=True)
        return Latent(*(torch.from_numpy(new).to(old) for new, old in pairs))

    def _gathered(self, site: str) -> Latent:
        places = self.sources.places
        mean, scale, draws = ([[each[at] for at in own] for own in places] for each in self[site])
        if site not in self.by_sentence:  # no shape says how to join it, so it stays a list
            return Latent(mean, scale, draws)
        joined_draws = [torch.cat(own, 1) for own in draws]
        return Latent([*map(torch.cat, mean)], [*map(torch.cat, scale)], joined_draws)

    def joined(self, site: str) -> Latent:
        """Tensors with a row for each document, or for each sentence of all documents.

        A latent of the corpus stays as it is.
        """
        mean, scale, draws = latent = self[site]
        if site in self.by_sentence:
            return Latent(torch.cat(mean), torch.cat(scale), torch.cat(draws, 1))
        if site not in self.by_document + self.by_corpus:
            raise InputError(
                f'The shape of "{site}" varies between documents. Use posterior["{site}"].'
            )
        return latent

    def to_pandas(self, site: str | None = None) -> pd.DataFrame:
        """A row for each `whole` document or each sentence, with the data's other columns.

        A latent of the corpus has a row for each of its numbers instead, indexed by their places.

        Args:
            site: Whose means and scales the table has, if not the first site's.
        """
        site = next(iter(self.sites)) if site is None else site
        if site in self.by_corpus:
            mean, scale = (torch.atleast_1d(each).numpy() for each in self[site][:2])
            places = pd.MultiIndex.from_product([*map(range, mean.shape)])
            return pd.DataFrame({"mean": mean.ravel(), "scale": scale.ravel()}, places)
        whole = self.whole()
        latent, labels, fields = whole.joined(site), whole.labels(site), whole.fields()
        numbers = [
            pd.DataFrame(values.reshape(len(values), -1).numpy()).add_prefix(f"{name}_")
            for name, values in (("mean", latent.mean), ("scale", latent.scale))
        ]
        taken = {name for table in (labels, *numbers) for name in table}
        fields = fields.rename(columns=lambda name: f"{name} (data)" if name in taken else name)
        parts = [labels, fields.iloc[labels.index], *numbers]
        return pd.concat([each.reset_index(drop=True) for each in parts], axis=1)

    def to_arviz(self) -> Any:
        """One chain of draws. The sentences of all documents lie end to end.

        It runs the model at each draw, for `observed_data`, each document's `log_likelihood` and
        the `posterior_predictive`. A model with a text decoder has none of those.

        After annealing, `sample_stats` has the `diagnostics`, and the `source` chain of each draw
        with its `log_weight`. The draws have been resampled, so do not weight them again.
        """
        return inference_data(self)

    def labels(self, site: str | None = None) -> pd.DataFrame:
        """What each of a site's rows belongs to. The index is its document's place in `corpus`."""
        rows = range(len(self.corpus)) if isinstance(self.corpus, Vectors) else self.corpus.rows
        if site not in self.by_sentence:
            texts = [
                each if isinstance(each, str) else getattr(each, "text", "") for each in self.corpus
            ]
            return pd.DataFrame({"row": rows, "text": texts})
        sizes, order = np.array([*map(len, self.sentences)]), self.sources.order
        ends = pd.Series(sizes[order], order).groupby(self.sources.numbers[order]).cumsum()
        spans = zip(ends.sort_index() - sizes, sizes, strict=True)  # in their whole documents
        owners = np.repeat(range(len(rows)), sizes)
        columns = {
            "row": np.array(rows)[owners],
            "position": [start + at for start, size in spans for at in range(size)],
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
