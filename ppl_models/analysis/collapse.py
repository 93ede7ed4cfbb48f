"""Is it collapsed? What the latents hold, and what the decoder makes of that."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from ppl_models.analysis.sampling import (
    Mean,
    kept_documents,
    latent_draws,
    sentence_log_probs,
    some_of,
    studying,
)
from ppl_models.data.corpus import sources_of
from ppl_models.distributions.forms import conditioned
from ppl_models.errors import InputError, counted
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.families import families_of, stem_and_number
from ppl_models.infer.masks import element_mask
from ppl_models.infer.mode import collated, device_of
from ppl_models.infer.terms import Draw, log_joint, log_probs
from ppl_models.infer.traces import (
    PARTICLES,
    Site,
    Sites,
    as_float64,
    latents_of,
    run_sites,
    site_moments,
    value_moments,
    values_of,
)
from ppl_models.progress import progress_bar
from ppl_models.protocol import named_sites_of, require_guide
from ppl_models.run.comparable import about_the_other_run
from ppl_models.run.latents import seeded_by
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.text.model import TextModel

_DRAWS = 64
_ACTIVE = 0.01  # the variance of a posterior mean over the data (Burda et al., 2016)
_NEGLIGIBLE, _SMALL = 0.1, 0.5  # nats a document
_MOST_COMPARED, _AT_ONCE = 4000, 256  # vectors, for the mutual information


@dataclass(frozen=True)
class Level:
    """One latent site, or one family of numbered sites.

    Attributes:
        label: Its name in words.
        kl, shuffle_cost: In nats a document.
        kl_by_dimension: Between Normals with the moments of the posterior and the prior. It is
            empty for a discrete site, for one with no finite moments, and for one whose prior
            depends on an enumerated site.
        active: How many of its `dimensions` vary with the document.
        information, ceiling: In nats a vector. A discrete site has no `information`.
    """

    label: str
    kl: Mean
    kl_by_dimension: Tensor
    active: int
    dimensions: int
    information: float | None
    ceiling: float
    shuffle_cost: Mean


@dataclass(frozen=True, repr=False)
class Collapse(Shown):
    """`distortion`, `gain` and the levels' `shuffle_cost` are from a sample of `decoded` documents.

    Each piece of a long document has latents of its own, so the figures are then for a piece, as
    the rate is in training. Their standard errors are still over whole documents.

    Attributes:
        pieces: As many as there are `documents`, unless some were split.
        levels: By site, without any of the corpus. Each is also an attribute, such as `z_t`.
        by_position: For each place in a document, from 0, the `kl` of its sentence's latent, its
            `se` and `count`. It is empty if no site has a term for each sentence.
        gain: The reconstruction gained over `lm`, in nats a document, or None without one.
    """

    documents: int
    pieces: int
    decoded: int
    rate: Mean
    distortion: Mean
    levels: dict[str, Level]
    by_position: pd.DataFrame
    gain: Mean | None
    gain_per_nat: float | None

    title = "Is it collapsed?"

    def __getattr__(self, name: str) -> Level:
        if name in vars(self).get("levels", ()):
            return self.levels[name]
        raise AttributeError(f"This result has no site {name}.")

    @property
    def noun(self) -> str:
        """What one set of latents is for."""
        return "piece" if self.pieces > self.documents else "document"

    @property
    def collapsed(self) -> bool:
        return self.rate.value < 2 * _NEGLIGIBLE

    @property
    def verdict(self) -> str:
        if self.collapsed:
            return (
                f"Yes. The latents hold {self.rate.value:z.2f} nats a {self.noun}, so the "
                "posterior is the prior and says nothing of the data. Train with a rate."
            )
        used = set(map(_is_used, self.levels.values()))
        if True in used:
            opening = "Partly." if False in used else "No."
        else:
            opening = "Unclear." if None in used else "In effect, yes."
        parts = [opening, *(_about(level, len(self.levels) > 1) for level in self.levels.values())]
        if self.gain is not None and self.gain.exceeds(_NEGLIGIBLE):
            pay = "pay" if (self.gain_per_nat or 0) >= 1 else "do not pay"
            parts.append(
                f"Each nat of KL gains {self.gain_per_nat:.2f} of reconstruction over the plain "
                f"decoder, so in the ELBO the latents {pay} for themselves."
            )
        elif self.gain is not None:
            parts.append("The reconstruction is not clearly better than the plain decoder's.")
        return " ".join(parts)

    def figures(self) -> dict[str, str]:
        def both(describe: Any) -> str:
            return "; ".join(f"{level.label} {describe(level)}" for level in self.levels.values())

        all_read, decoded = f"{self.documents:,}", f"{self.decoded:,}"
        if self.pieces > self.documents:
            all_read += f" documents in {self.pieces:,} pieces"
            decoded = f"pieces of {counted(self.decoded, 'document')}"
        rows = {
            "rate": f"{self.rate} nats a {self.noun}, over {all_read}",
            "distortion": f"{self.distortion} nats a {self.noun}, over {decoded}",
            "KL": both(lambda level: level.kl),
            "active units": both(lambda level: f"{level.active} of {level.dimensions}"),
            "mutual information": both(
                lambda level: (
                    "not measured"
                    if level.information is None
                    else f"{level.information:z.2f} nats (ceiling {level.ceiling:.2f})"
                )
            ),
            "cost of shuffling": both(lambda level: level.shuffle_cost),
        }
        return rows if self.gain is None else rows | {"gain over lm": f"{self.gain} nats"}


def _is_used(level: Level) -> bool | None:
    """None if the documents are too few to tell."""
    cost = level.shuffle_cost
    if level.kl.value < _NEGLIGIBLE or abs(cost.value) + 2 * cost.se < _SMALL:
        return False
    return cost.exceeds(_NEGLIGIBLE) or None


def _about(level: Level, has_others: bool) -> str:
    is_plural = level.label.startswith("the ")
    subject, holds, it = (
        (f"T{level.label[1:]}", "hold", "them") if is_plural else (level.label, "holds", "it")
    )
    if level.kl.value < _NEGLIGIBLE:
        return f"{subject} {holds} next to nothing."
    held = f"{subject} {holds} {level.kl.value:.1f} nats in {counted(level.active, 'active unit')}"
    if (used := _is_used(level)) is None:
        return f"{held}; whether the decoder uses {it} takes more documents to tell."
    if used:
        return f"{held}, and the decoder loses {level.shuffle_cost.value:.1f} with another text's."
    given = ", given the other level" if has_others else ""
    return f"{held}, but the decoder does about as well without {it}{given}."


def collapse(
    run: Run,
    texts: Any,
    *,
    lm: Run | None = None,
    decoded: int = 100,
    seed: int = 0,
    progress: bool = True,
) -> Collapse:
    """Is it collapsed? What each latent site holds, and whether the likelihood uses that.

    Args:
        run: Of any model with a guide.
        texts: A corpus, or whatever else the model takes as data.
        lm: A run of the plain decoder that was trained for as long, to measure the `gain` over.
        decoded: The most documents, or pieces of long ones, that go through the decoder: once, and
            again for each site. A guide such as `Iterative` also runs it on all of `texts`.
        seed: Of every random draw.
        progress: Whether to show a progress bar.

    Returns:
        The figures, with a `verdict` in words.

    Examples:
        >>> list(ppl.analysis.collapse(run, corpus[:4]).levels)
        ['z_t', 'z']
    """
    documents = kept_documents(run, texts, least=2)
    if decoded < 2:
        raise InputError(f"decoded is 2 or more, not {decoded}.")
    places, some = some_of(documents, decoded, seed)
    sources = sources_of(documents)
    numbers, decoded_numbers = sources.numbers, sources.numbers[places]
    plain = None if lm is None else _plain_scores(run, lm, some, progress)
    with studying(run, seed):
        by_site = [_summaries(draws) for draws in latent_draws(run, documents, _DRAWS, seed)]
        shapes = {name: site.mean.shape for each in by_site for name, site in each.items()}
        families = families_of(shapes, named_sites_of(run.model))
        found = [_by_family(each, families) for each in by_site]
        names = [*dict.fromkeys(name for each in found for name in each)]
        if not names:
            raise InputError("In these documents every latent is masked, so it holds nothing.")
        members = {name: [site for site in families if families[site] == name] for name in names}
        own, shuffled = _reconstructions(run, some, decoded_numbers, members, seed, progress)
        costs = {name: Mean.of(own - shuffled[name], decoded_numbers) for name in names}
        levels = {
            name: _level(name, [each.get(name) for each in found], numbers, costs[name])
            for name in names
        }
    rates = np.array([sum(site.kl for site in each.values()) for each in found])
    gain = None if plain is None else Mean.of(own - plain, decoded_numbers)
    spent = float(rates[places].mean())
    positions = [
        [each[name].by_position if name in each else [] for each in found] for name in names
    ]
    return Collapse(
        documents=sources.count,
        pieces=len(documents),
        decoded=len(np.unique(decoded_numbers)),
        rate=Mean.of(rates, numbers),
        distortion=Mean.of(-own, decoded_numbers),
        levels=levels,
        by_position=_by_position(next((each for each in positions if any(each)), []), numbers),
        gain=gain,
        gain_per_nat=gain.value / spent if gain is not None and spent > 0 else None,
    )


def _by_position(kls: list[list[float]], sources: np.ndarray) -> pd.DataFrame:
    rows = []
    for _, column in pd.DataFrame([pd.Series(each, dtype=float) for each in kls]).items():
        own = column.dropna()
        mean, count = Mean.of(own, sources[own.index]), len(np.unique(sources[own.index]))
        rows.append((mean.value, mean.se if count > 1 else math.nan, count))
    return pd.DataFrame(rows, columns=["kl", "se", "count"])


class _Summary(NamedTuple):
    """One site or family of one document. The tensors are NaN where it is masked."""

    kl: float
    by_dimension: Tensor  # [vectors, dim]
    by_position: list[float]
    mean: Tensor  # [vectors, dim]
    scale: Tensor
    is_discrete: bool
    has_rows: bool  # a vector for each sentence, or the like


def _summaries(draws: list[Draw]) -> dict[str, _Summary]:
    """Of each site that is not wholly masked."""
    kls, found = [draw.kl(log_probs(draw.model), known=draw.latents) for draw in draws], {}
    for name in draws[0].latents:
        q, p = draws[0].guide[name], draws[0].model[name]
        is_one, event = len(draws) == 1, q["fn"].event_shape
        values = (
            q["value"] if is_one else torch.stack([each.guide[name]["value"] for each in draws])
        )
        moments = site_moments(q) if is_one else value_moments(values)
        mean, scale = (as_float64(each).reshape(-1, event[-1] if event else 1) for each in moments)
        exists = element_mask(q).cpu().reshape(-1, *mean.shape)[0]
        is_discrete, by_dimension = q["fn"].support.is_discrete, torch.full_like(mean, math.nan)
        if not (is_discrete or depends_on_enumeration(p)):
            each = [kl_divergence(_normal(d.guide[name]), _normal(d.model[name])) for d in draws]
            by_dimension = as_float64(torch.stack(each)).reshape(-1, *mean.shape).mean(0)
        terms = sentence_log_probs(draws, name)
        if exists.any():
            found[name] = _Summary(
                float(np.mean([float(as_float64(kl[name]).mean()) for kl in kls])),
                by_dimension.where(exists, 0),
                [] if terms is None else (terms[0] - terms[1])[exists.any(1)].tolist(),
                mean.where(exists, math.nan),
                scale.where(exists, math.nan),
                is_discrete,
                has_rows=len(event) > 1,
            )
    return found


def _by_family(sites: dict[str, _Summary], families: dict[str, str]) -> dict[str, _Summary]:
    found = {}
    for family in dict.fromkeys(families[name] for name in sites):
        names = sorted((name for name in sites if families[name] == family), key=stem_and_number)
        steps = [sites[name] for name in names]
        found[family] = sites[family] if family in sites else _of_steps(steps)
    return found


def _of_steps(steps: list[_Summary]) -> _Summary:
    return _Summary(
        kl=sum(each.kl for each in steps),
        by_dimension=torch.stack([each.by_dimension.flatten() for each in steps]),
        by_position=[each.kl for each in steps],
        mean=torch.stack([each.mean.flatten() for each in steps]),
        scale=torch.stack([each.scale.flatten() for each in steps]),
        is_discrete=steps[0].is_discrete,
        has_rows=True,
    )


def _normal(site: Site) -> Normal:
    """For each element, a Normal with the site's moments, given its parents where it knows them."""
    distribution, value = conditioned(site["fn"], site["value"]), site["value"]
    try:
        loc, scale = distribution.mean, distribution.variance.sqrt()
    except NotImplementedError:
        has_particles = any(frame.name == PARTICLES for frame in site["cond_indep_stack"])
        loc, scale = value_moments(distribution.sample(() if has_particles else (_DRAWS,)))
    return Normal(loc.expand_as(value), scale.expand_as(value), validate_args=False)


def _level(
    name: str, documents: list[_Summary | None], sources: np.ndarray, shuffle_cost: Mean
) -> Level:
    """A document that lacks the site has a KL of 0 there."""
    each = [one for one in documents if one is not None]
    width = _width(each)
    mean = torch.cat([one.mean.reshape(-1, width) for one in each])
    scale = torch.cat([one.scale.reshape(-1, width) for one in each])
    kl = torch.cat([one.by_dimension.reshape(-1, width) for one in each]).sum(0) / len(documents)
    is_whole = (mean.isfinite() & scale.isfinite()).all(1)
    chosen = torch.randperm(len(mean), device="cpu")
    chosen = chosen[is_whole[chosen]][:_MOST_COMPARED]
    is_measured = len(chosen) > 0 and not each[0].is_discrete
    return Level(
        label=f"the {name}_i" if each[0].has_rows else name,
        kl=Mean.of([0.0 if one is None else one.kl for one in documents], sources),
        kl_by_dimension=kl if kl.isfinite().all() else kl[:0],
        active=int((pd.DataFrame(mean.numpy()).var() > _ACTIVE).sum()),
        dimensions=width,
        information=_information(mean[chosen], scale[chosen]) if is_measured else None,
        ceiling=math.log(max(len(chosen), 1)),
        shuffle_cost=shuffle_cost,
    )


def _width(each: list[_Summary]) -> int:
    """Of one vector. An inner plate of one size for all documents holds its dimensions."""
    if not each[0].has_rows and len({one.mean.shape for one in each}) == 1:
        return each[0].mean.numel()
    widths = {one.mean.shape[1] for one in each}
    return widths.pop() if len(widths) == 1 else 1  # a number for each step


def _information(mean: Tensor, scale: Tensor) -> float:
    """E log q(z | x) / q(z), where q(z) is the mean of these N Normals. It is at most log N."""
    z, precision = mean + scale * torch.randn_like(mean), scale**-2
    offset = (mean**2 * precision).sum(1) / 2 + scale.log().sum(1)
    log_ratios = []
    for at in torch.arange(len(z), device=z.device).split(_AT_ONCE):
        # [z, x], up to a constant
        log_q = z[at] @ (mean * precision).T - z[at] ** 2 @ precision.T / 2 - offset
        log_ratios.append(log_q[:, at].diagonal() - log_q.logsumexp(1))
    return float(torch.cat(log_ratios).mean() + math.log(len(z)))


def _reconstructions(
    run: Run,
    documents: Any,
    sources: np.ndarray,
    families: dict[str, list[str]],
    seed: int,
    progress: bool,
) -> tuple[pd.Series, pd.DataFrame]:
    """log p(x | latents) with each document's own, and with one family from another document."""
    donors, device, rows = _donors(sources), device_of(run.model, run.guide), []
    batches, drawn = [collated(run.model, [each], device) for each in documents], []
    for document, batch in zip(documents, batches, strict=True):
        with seeded_by(document, seed, device):
            drawn.append(latents_of(run_sites(require_guide(run.guide), batch)))
    with progress_bar(total=len(donors), desc="decoding", unit="doc", disable=not progress) as bar:
        for at, (batch, own) in enumerate(zip(batches, drawn, strict=True)):
            changes = [{}, *(_borrowed(own, drawn[donors[at]], e) for e in families.values())]
            choices = (values_of(own) | each for each in changes)
            rows.append([float(log_joint(run.model, batch, given)[1]) for given in choices])
            bar.update()
    table = pd.DataFrame(rows)
    return table.pop(0), table.set_axis(list(families), axis=1)


def _donors(sources: np.ndarray) -> dict[int, int]:
    """For each place, the next in a random circle that is of another document, if any is."""
    order, donors = torch.randperm(len(sources)).tolist(), {}
    for turn, at in enumerate(order):
        others = order[turn + 1 :] + order[:turn]
        donors[at] = next((each for each in others if sources[each] != sources[at]), others[0])
    return donors


def _borrowed(own: Sites, other: Sites, names: list[str]) -> dict[str, Tensor]:
    """The other's values at these sites: cut if it has too many steps, and repeated if too few.

    Masked elements are neither taken nor replaced.
    """
    names = sorted(names, key=stem_and_number)
    lent = [other[name]["value"][element_mask(other[name])] for name in names if name in other]
    if not sum(map(len, lent)):
        return {}
    values, taken, found = torch.cat(lent), 0, {}
    for name in (name for name in names if name in own):
        exists = element_mask(own[name])
        places = taken + torch.arange(int(exists.sum()), device=values.device)
        found[name] = own[name]["value"].masked_scatter(exists, values[places % len(values)])
        taken += len(places)
    return found


def _plain_scores(run: Run, lm: Run, documents: Any, progress: bool) -> pd.Series:
    is_plain = isinstance(lm, Run) and isinstance(lm.model, TextModel) and not lm.model.has_latents
    if not is_plain or not isinstance(run.model, TextModel):
        raise InputError(f"lm is a loaded run of the plain decoder, for a text model; not {lm!r}.")
    if len({each.model.decoder.tokenizer.fingerprint for each in (run, lm)}) > 1:
        raise InputError("The two runs have different tokenizers, so their nats do not compare.")
    if lm.model.conditional != run.model.conditional:
        raise InputError("One of the two runs is given titles and the other is not.")
    with about_the_other_run(lm.folder or "lm"):
        return lm.evaluate(documents, progress=progress).per_piece.log_likelihood
