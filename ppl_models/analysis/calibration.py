"""Is the guide calibrated? The ranks of true latents among its draws, on simulated documents."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.analysis.ranks import INTERVAL, Ranks
from ppl_models.analysis.sampling import kept_documents, studying
from ppl_models.data.document import Document
from ppl_models.errors import InputError, counted
from ppl_models.infer.check.sites import guide_takes_particles
from ppl_models.infer.families import families_of
from ppl_models.infer.masks import element_mask
from ppl_models.infer.mode import collated, device_of
from ppl_models.infer.simulation import Simulated, simulated
from ppl_models.infer.structure import Structure, structure_of
from ppl_models.infer.traces import as_float64, documents_dim, draws_of, run_sites
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.models.linear_gaussian import LinearGaussian
from ppl_models.progress import progress_bar
from ppl_models.protocol import kind_of, named_sites_of, require_guide
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.text.model import TextModel

_LEAST = 20  # documents. With fewer, hardly any guide could be faulted


@dataclass(frozen=True, repr=False)
class Calibration(Shown):
    """Errors are over documents, since one document's ranks depend on each other.

    Attributes:
        table: For each site, its `verdict`: "too narrow", "too wide", "biased" or "fine".
            `coverage` is how often the guide's 90% interval holds the true value. `mean_rank` is
            0.5 with no bias, and is of the `dimension` that is most clearly biased. Both have an
            `_se`. `p_value` allows for all sites and dimensions. `documents` have the site.
        ranks: By site.
        documents, draws: How many were simulated, and how many the guide gave for each.
    """

    table: pd.DataFrame
    ranks: dict[str, Ranks]
    documents: int
    draws: int

    title = "Is the guide calibrated?"

    @property
    def verdicts(self) -> dict[str, str]:
        return self.table.verdict.to_dict()

    @property
    def verdict(self) -> str:
        faults = [f"{site} is {each}" for site, each in self.verdicts.items() if each != "fine"]
        opening = f"On {counted(self.documents, 'document')} drawn from the model, "
        if faults:
            return f"No. {opening}the guide's {', and its '.join(faults)}."
        return (
            f"{opening}every site is fine. A guide that ignored the document and gave the prior "
            "would be so too."
        )

    def figures(self) -> dict[str, str]:
        return {
            site: f"{row.verdict}; {INTERVAL:.0%} intervals hold {row.coverage:.1%} ± "
            f"{row.coverage_se:.1%}; the worst mean rank is {row.mean_rank:.2f} ± "
            f"{row.mean_rank_se:.2f}, in dimension {row.dimension}"
            for site, row in self.table.iterrows()
        }


def calibration(
    run: Run, documents: Any, *, draws: int = 100, seed: int = 0, progress: bool = True
) -> Calibration:
    """Is the guide calibrated? Simulation-based calibration (Talts et al., 2018).

    The latents that made a document are an exact draw from its posterior, so their ranks among an
    exact guide's draws are uniform. An exact guide is "fine" at all its sites 95% of the time or
    more. So is a guide that equals the prior, which `collapse` finds.

    Args:
        run: Of any model with a guide for its documents' latents.
        documents: One document is drawn from the model for each of these, 20 or more. They lend
            only what the model is given, such as a title, a length or covariates. One of our
            models that is given nothing also takes a count.
        draws: The guide's, for each document.
        seed: Of every random draw.
        progress: Whether to show a progress bar.

    Returns:
        A `table` with a row and a verdict for each site, and a `verdict` in words.
        `plot_calibration` draws its ranks.

    Examples:
        >>> toy = ppl.LinearGaussian()
        >>> ppl.analysis.calibration(ppl.Run(toy, ppl.guides.Exact(toy)), 40).verdicts
        {'z_t': 'fine', 'z': 'fine'}
    """
    if not isinstance(draws, Integral) or draws < 10:
        raise InputError(f"draws is a whole number, 10 or more, not {draws}.")
    if isinstance(documents, Integral):
        documents = _blanks(run.model, int(documents), seed)
    templates = kept_documents(run, documents, _LEAST)
    with studying(run, seed):
        ranker = _Ranker(run, templates, draws)
        made = simulated(run.model, run.guide, templates)
        shown: dict[str, Any] = {"desc": "calibrating", "unit": "doc", "disable": not progress}
        found = [*map(ranker.of, progress_bar(iterable=made, total=len(templates), **shown))]
    ranks = _by_family(found, named_sites_of(run.model))
    if not ranks:
        raise InputError("In these documents every latent is masked, so there is nothing to rank.")
    rows = {site: _row(each, len(ranks), seed) for site, each in ranks.items()}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")
    return Calibration(table, ranks, len(found), draws)


def _blanks(model: Any, count: int, seed: int) -> Any:
    """Templates, for those of our models that need nothing from them."""
    if count < _LEAST:
        raise InputError(f"This takes {_LEAST} documents or more, not {count}.")
    if isinstance(model, LinearGaussian):
        return model.sample(count, seed=seed + 1)  # a stream of its own, for the lengths
    if isinstance(model, GMVAE) and not model.condition_dim:
        return torch.zeros(count, model.dim)
    if isinstance(model, TextModel) and not model.conditional:
        return [Document("A text.", row=row) for row in range(count)]
    raise InputError(
        f"In place of a count, give this {kind_of(model)} some documents, which lend it their "
        f"shapes and whatever it is given. One may be repeated, as in [document] * {count}."
    )


class _Ranker:
    def __init__(self, run: Run, templates: Any, draws: int) -> None:
        self.model, self.guide, self.draws = run.model, require_guide(run.guide), draws
        self.device = device_of(run.model, run.guide)
        first = collated(run.model, templates[:1], self.device)
        self.vectorized = guide_takes_particles(self.guide, first)

    def of(self, made: Simulated) -> dict[str, np.ndarray]:
        """By site, as [steps, ...], with NaN where an element is masked."""
        given = made.corpus | made.latents
        sites = run_sites(self.model, made.batch, given=given)
        structure, found = structure_of(self.model, made.batch), {}
        for name, draws in self._draws(made, structure).items():
            if name not in sites:  # an auxiliary site
                continue
            if name not in made.latents:
                raise InputError(f'The model\'s simulate gives no value for the latent "{name}".')
            site, described = sites[name], structure.sites[name]
            exists = element_mask(site).cpu()
            ranks = _ranks(name, as_float64(site["value"]), as_float64(draws), exists)
            if described.level == "step" and described.family == name:
                assert structure.step_mask is not None
                ranks = ranks.reshape(-1, *site["fn"].event_shape).movedim(1, 0)
                found[name] = ranks[structure.step_mask.flatten().cpu()].numpy()
            else:
                found[name] = ranks[None].numpy()
        return found

    def _draws(self, made: Simulated, structure: Structure) -> dict[str, Tensor]:
        """A guide that takes no particles gets a batch of copies, which is as quick."""
        if self.vectorized or made.document is None:
            return draws_of(self.guide, made.batch, self.draws, self.vectorized, made.corpus)
        copies = collated(self.model, [made.document] * self.draws, self.device)
        return {
            name: site["value"].movedim(documents_dim(site, structure.plate), 0)
            for name, site in run_sites(self.guide, copies, given=made.corpus).items()
            if name in made.latents and not site["is_observed"]
        }


def _ranks(name: str, true: Tensor, draws: Tensor, exists: Tensor) -> Tensor:
    """From 0 to 1. Each is spread evenly over its ties, so a discrete site's are uniform too."""
    true, draws = true.reshape(exists.shape), draws.reshape(len(draws), *exists.shape)
    if true[exists].isnan().any() or draws[:, exists].isnan().any():
        raise InputError(
            f'On a document drawn from the model, "{name}" has a value that is not a number. Check '
            "that the weights are finite, and that the guide takes all that the model can draw."
        )
    below, ties = (draws < true).sum(0), (draws == true).sum(0)
    ranks = (below + torch.rand_like(true) * (ties + 1)) / (len(draws) + 1)
    return ranks.where(exists, torch.nan)


def _by_family(documents: Sequence[Mapping[str, np.ndarray]], known: set[str]) -> dict[str, Ranks]:
    """A document with one step has no siblings to show the family, so all documents decide."""
    families = families_of(
        {name: each.shape for own in documents for name, each in own.items()}, known
    )
    steps: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for at, own in enumerate(documents):
        for name, ranks in own.items():
            if not np.isnan(ranks).all():
                steps[families[name]][at].append(ranks)
    return {name: Ranks.of([*map(np.concatenate, own.values())]) for name, own in steps.items()}


def _row(ranks: Ranks, sites: int, seed: int) -> dict[str, Any]:
    verdict, p_value = ranks.judged(sites, seed)
    coverage, mean = ranks.coverage, ranks.take(ranks.most_biased).mean
    return {
        "verdict": verdict,
        "coverage": coverage.value,
        "coverage_se": coverage.se,
        "mean_rank": mean.value,
        "mean_rank_se": mean.se,
        "dimension": ranks.most_biased,
        "p_value": p_value,
        "documents": ranks.count,
    }
