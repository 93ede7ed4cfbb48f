"""The guide's posterior for each document of a corpus."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import evaluating
from ppl_models.infer.moments import Moments, site_moments
from ppl_models.infer.traces import Guide, run_sites
from ppl_models.models.priors import MixturePrior
from ppl_models.recipes.options import Drawing
from ppl_models.runs.abilities import HasChain, ModelsVectors, require, require_guide
from ppl_models.runs.vectors import component_shares
from ppl_models.runs.views import Shown
from ppl_models.seeding import derive_seed, seeded

FOR_MOMENTS = 128  # draws


class Latent(NamedTuple):
    """`scale` is a standard deviation. `draws` has one more dimension, in front."""

    mean: Any
    scale: Any
    draws: Any


@dataclass(frozen=True, repr=False)
class Posterior(Shown):
    """In the order of `corpus`, which holds the documents that the model kept.

    z_t: its mean is [documents, global_dim].
    z: lists, with a tensor for each document. A mean is [sentences, local_dim].
    sentences: each document's, as text.

    Draws with the same index were drawn together.
    """

    corpus: Corpus
    z_t: Latent
    z: Latent
    sentences: list[list[str]]

    def __repr__(self) -> str:
        return f"<{self.title}>"

    @property
    def title(self) -> str:
        sentences = counted(sum(map(len, self.z.mean)), "sentence")
        return f"Posterior of {counted(len(self.corpus), 'document')} and {sentences}"

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"The first documents": self.to_pandas().head().iloc[:, :8]}

    def to_pandas(self, site: Literal["z_t", "z"] = "z_t") -> pd.DataFrame:
        """A row for each document, or for `z` each sentence, with the data's other columns."""
        if site not in ("z_t", "z"):
            raise InputError(f'The site is "z_t" or "z", not {site!r}.')
        labels, fields = self.labels(site), self.fields()
        latent = self.z_t if site == "z_t" else Moments(*map(torch.cat, self.z[:2]))
        numbers = [
            pd.DataFrame(values.numpy()).add_prefix(f"{name}_")
            for name, values in (("mean", latent.mean), ("scale", latent.scale))
        ]
        taken = {name for table in (labels, *numbers) for name in table}
        fields = fields.rename(columns=lambda name: f"{name} (data)" if name in taken else name)
        fields = fields.iloc[labels.index]
        parts = [labels, fields, *numbers]
        return pd.concat([each.reset_index(drop=True) for each in parts], axis=1)

    def to_arviz(self) -> Any:
        """One chain of draws. The sentences of all documents lie end to end."""
        try:
            import arviz
            import xarray
        except ImportError as error:
            raise ImportError('This needs: pip install "ppl-models[arviz]"') from error
        documents, sentences = self.labels("z_t"), self.labels("z")
        draws = xarray.Dataset(
            {
                "z_t": (("chain", "draw", "document", "global_dim"), self.z_t.draws[None]),
                "z": (("chain", "draw", "sentence", "local_dim"), torch.cat(self.z.draws, 1)[None]),
            },
            {
                "document": documents.row.to_numpy(),
                "sentence_row": ("sentence", sentences.row.to_numpy()),
                "sentence_position": ("sentence", sentences.position.to_numpy()),
            },
        )
        numbered = {name: range(size) for name, size in draws.sizes.items() if name != "document"}
        # ArviZ 1 has xarray's DataTree in place of its own InferenceData.
        convert = getattr(arviz, "convert_to_datatree", None) or arviz.convert_to_inference_data
        return convert(draws.as_numpy().assign_coords(numbered))

    def labels(self, site: str) -> pd.DataFrame:
        """What each vector belongs to. The index is its document's place in `corpus`."""
        rows = [getattr(each, "row", at) for at, each in enumerate(self.corpus)]
        if site == "z_t":
            texts = [getattr(each, "text", "") for each in self.corpus]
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


@torch.no_grad()
def posterior(model: Any, guide: Guide | None, texts: Texts, options: Drawing) -> Posterior:
    corpus = require(model, HasChain).keep(texts)
    require_guide(guide)
    found: dict[str, list[Any]] = {"z_t": [], "z": [], "text": []}
    with evaluating(model, guide, None):
        for document in corpus:
            with seeded_by(document, options.seed, model.device):
                batch = model.collate([document])
                sites = run_sites(guide, batch, max(options.draws, FOR_MOMENTS))
            for name in ("z_t", "z"):
                own = (
                    *site_moments(sites[name]),
                    sites[name]["value"][: options.draws].transpose(0, 1),
                )
                found[name].append([each[0].to("cpu", copy=True) for each in own])
            blank = [[""] * batch.sentence_mask.shape[1]]  # vectors have no text
            found["text"] += getattr(batch, "sentences", blank)
    (mean, scale, draws), z = (map(list, zip(*found[name], strict=True)) for name in ("z_t", "z"))
    z_t = Latent(torch.stack(mean), torch.stack(scale), torch.stack(draws, 1))
    return Posterior(corpus, z_t, Latent(*z), found["text"])


@torch.no_grad()
def clusters(model: Any, guide: Guide | None, texts: Texts, seed: int) -> torch.Tensor:
    if isinstance(model, ModelsVectors):
        return component_shares(model, guide, texts, seed)
    prior = getattr(model, "global_prior", None)
    if not isinstance(prior, MixturePrior):
        raise InputError("This model has no clusters. Build or train it with the setting clusters.")
    draws = posterior(model, guide, texts, Drawing(draws=FOR_MOMENTS, seed=seed)).z_t.draws
    return prior.responsibilities(draws.to(model.device)).mean(0).cpu()


def seeded_by(document: Any, seed: int, device: torch.device) -> AbstractContextManager[None]:
    """A random stream of the document's own, so that its copies get the same numbers anywhere."""
    if isinstance(document, torch.Tensor):
        return seeded(derive_seed(seed, repr(document.tolist())), device)
    return seeded(derive_seed(seed, document.digest), device)
