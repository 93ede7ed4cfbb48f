"""Is it collapsed? What the latents hold, and what the decoder makes of that."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from ppl_models.analysis.sampling import (
    LEVELS,
    Mean,
    kept_documents,
    q_and_p,
    sentence_log_probs,
    some_of,
    studying,
)
from ppl_models.distributions.chain import MarkovChain
from ppl_models.errors import InputError, counted
from ppl_models.infer.moments import site_moments
from ppl_models.infer.terms import closed_forms
from ppl_models.infer.traces import Site, Sites, exactly, log_density, run_sites
from ppl_models.recipes.comparable import about_the_other_run
from ppl_models.runs.run import Run
from ppl_models.runs.views import Shown
from ppl_models.train.logs import progress_bar

_DRAWS = 64
_ACTIVE = 0.01  # the variance of a posterior mean over the data (Burda et al., 2016)
_NEGLIGIBLE, _SMALL = 0.1, 0.5  # nats a document
_MOST_COMPARED = 4000  # vectors, for the mutual information
_NAMES = {"z_t": "z_t", "z": "the z_i"}


@dataclass(frozen=True)
class Level:
    """kl, shuffle_cost: in nats a document. information, ceiling: in nats a vector."""

    kl: Mean
    kl_by_dimension: Tensor
    active: int
    information: float
    ceiling: float
    shuffle_cost: Mean


@dataclass(frozen=True, repr=False)
class Collapse(Shown):
    """`distortion`, `gain` and the levels' `shuffle_cost` are from a sample of `decoded` documents.

    gain: the reconstruction gained over `lm`, in nats a document. It is None without one.
    by_position: for each place in a document, from 0, the `kl` of its z_i, its `se` and `count`.
    """

    documents: int
    decoded: int
    rate: Mean
    distortion: Mean
    z_t: Level
    z: Level
    by_position: pd.DataFrame
    gain: Mean | None
    gain_per_nat: float | None

    title = "Is it collapsed?"

    @property
    def collapsed(self) -> bool:
        return self.rate.value < 2 * _NEGLIGIBLE

    @property
    def verdict(self) -> str:
        if self.collapsed:
            return (
                f"Yes. The latents hold {self.rate.value:z.2f} nats a document, so the posterior "
                "is the prior and says nothing of the text. Train with a rate."
            )
        used = {_is_used(getattr(self, name)) for name in LEVELS}
        if True in used:
            opening = "Partly." if False in used else "No."
        else:
            opening = "Unclear." if None in used else "In effect, yes."
        parts = [opening, *(_about(name, getattr(self, name)) for name in LEVELS)]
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
            return "; ".join(f"{_NAMES[name]} {describe(getattr(self, name))}" for name in LEVELS)

        rows = {
            "rate": f"{self.rate} nats a document, over {self.documents:,}",
            "distortion": f"{self.distortion} nats a document, over {self.decoded:,}",
            "KL": both(lambda level: level.kl),
            "active units": both(lambda level: f"{level.active} of {len(level.kl_by_dimension)}"),
            "mutual information": both(
                lambda level: f"{level.information:z.2f} nats (ceiling {level.ceiling:.2f})"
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


def _about(name: str, level: Level) -> str:
    subject, holds, it = ("z_t", "holds", "it") if name == "z_t" else ("The z_i", "hold", "them")
    if level.kl.value < _NEGLIGIBLE:
        return f"{subject} {holds} next to nothing."
    held = f"{subject} {holds} {level.kl.value:.1f} nats in {counted(level.active, 'active unit')}"
    if (used := _is_used(level)) is None:
        return f"{held}; whether the decoder uses {it} takes more documents to tell."
    if used:
        return f"{held}, and the decoder loses {level.shuffle_cost.value:.1f} with another text's."
    return f"{held}, but the decoder does about as well without {it}, given the other level."


def collapse(
    run: Run,
    texts: Any,
    *,
    lm: Run | None = None,
    decoded: int = 100,
    seed: int = 0,
    progress: bool = True,
) -> Collapse:
    """lm: a run of the plain decoder, trained for as long.

    decoded: the most documents that go through the decoder, three times each.
    """
    documents = kept_documents(run, texts, least=2)
    if decoded < 2:
        raise InputError(f"decoded is 2 or more, not {decoded}.")
    places, some = some_of(documents, decoded, seed)
    plain = None if lm is None else _plain_scores(run, lm, some, progress)
    with studying(run, seed):
        found = [
            _columns(q, {name: p[name] for name in LEVELS})
            for q, p in q_and_p(run, documents, _DRAWS, seed)
        ]
        each = {name: [columns[name][0] for columns in found] for name in found[0]}
        z_t, z = ([each[f"{name} draw"][at] for at in places] for name in LEVELS)
        scores = _reconstructions(run, some, z_t, z, progress)
        levels = {name: _level(name, each, scores.own - scores[name]) for name in LEVELS}
    rates = torch.stack(each["z_t kl"]) + torch.stack(each["z kl"])
    gain = None if plain is None else Mean.of(scores.own - plain)
    spent = float(rates[places].mean())
    by_position = pd.DataFrame([dict(enumerate(kl.tolist())) for kl in each["kl by position"]])
    return Collapse(
        documents=len(documents),
        decoded=len(some),
        rate=Mean.of(rates),
        distortion=Mean.of(-scores.own),
        by_position=by_position.agg(["mean", "sem", "count"]).T.set_axis(
            ["kl", "se", "count"], axis=1
        ),
        gain=gain,
        gain_per_nat=gain.value / spent if gain is not None and spent > 0 else None,
        **levels,
    )


def _columns(q: Sites, p: Sites) -> dict[str, Tensor]:
    """Each is [documents, ...]."""
    columns = {"kl by position": sentence_log_probs(q["z"]) - sentence_log_probs(p["z"])}
    closed = closed_forms(p, q)
    for name in LEVELS:
        by_element = exactly(kl_divergence(_normal(q[name]), _normal(p[name]))).mean(0)
        sampled = exactly(log_density({name: q[name]}) - log_density({name: p[name]})).mean(0)
        columns[f"{name} kl"] = by_element.flatten(1).sum(1) if name in closed else sampled
        columns[f"{name} by dimension"] = by_element.sum(1) if name == "z" else by_element
        columns[f"{name} mean"], columns[f"{name} scale"] = map(exactly, site_moments(q[name]))
        columns[f"{name} draw"] = q[name]["value"][0].clone()
    return columns


def _normal(site: Site) -> Normal:
    """For each element, a Normal with the site's moments, given its parents where it knows them."""
    distribution, value = site["fn"], site["value"]
    if isinstance(distribution, MarkovChain):
        distribution = distribution.conditionals(value)
    try:
        loc, scale = distribution.mean, distribution.variance.sqrt()
    except NotImplementedError:
        drawn = distribution.sample()
        loc, scale = drawn.mean(0), drawn.std(0)
    return Normal(loc.expand_as(value), scale.expand_as(value), validate_args=False)


def _level(name: str, each: dict[str, list[Tensor]], costs: pd.Series) -> Level:
    mean, scale = (torch.vstack(each[f"{name} {moment}"]) for moment in ("mean", "scale"))
    chosen = torch.randperm(len(mean), device="cpu")[:_MOST_COMPARED]
    return Level(
        kl=Mean.of(torch.stack(each[f"{name} kl"])),
        kl_by_dimension=torch.stack(each[f"{name} by dimension"]).mean(0),
        active=int((mean.var(0) > _ACTIVE).sum()),
        information=_information(mean[chosen], scale[chosen]),
        ceiling=math.log(len(chosen)),
        shuffle_cost=Mean.of(costs),
    )


def _information(mean: Tensor, scale: Tensor) -> float:
    """E log q(z | x) / q(z), where q(z) is the mean of these N Normals. It is at most log N."""
    z, precision = mean + scale * torch.randn_like(mean), scale**-2
    squares = z**2 @ precision.T - 2 * z @ (mean * precision).T + (mean**2 * precision).sum(1)
    log_q = -squares / 2 - scale.log().sum(1)  # [z, x], less a constant
    return float((log_q.diagonal() - log_q.logsumexp(1)).mean() + math.log(len(z)))


def _reconstructions(
    run: Run, documents: Any, z_t: list[Tensor], z: list[Tensor], progress: bool
) -> pd.DataFrame:
    """log p(x | latents): its `own`, and with `z_t` or `z` taken from another document."""
    order = torch.randperm(len(documents)).tolist()
    donors, rows = dict(zip(order, order[1:] + order[:1], strict=True)), []
    with progress_bar(total=len(order), desc="decoding", unit="doc", disable=not progress) as bar:
        for at, document in enumerate(documents):
            other = donors[at]
            borrowed = z[other][torch.arange(len(z[at])) % len(z[other])]  # repeated, if too few
            given = {
                "z_t": torch.stack([z_t[at], z_t[other], z_t[at]])[:, None],
                "z": torch.stack([z[at], z[at], borrowed])[:, None],
            }
            sites = run_sites(run.model, run.model.collate([document]), 3, given)
            observed = {name: site for name, site in sites.items() if name not in LEVELS}
            rows.append(log_density(observed).flatten().tolist())
            bar.update()
    return pd.DataFrame(rows, columns=["own", *LEVELS])


def _plain_scores(run: Run, lm: Run, documents: Any, progress: bool) -> pd.Series:
    if not isinstance(lm, Run) or lm.model.kind != "lm" or not hasattr(run.model, "decoder"):
        raise InputError(f"lm is a loaded run of the plain decoder, for a text model; not {lm!r}.")
    if len({each.model.decoder.tokenizer.fingerprint for each in (run, lm)}) > 1:
        raise InputError("The two runs have different tokenizers, so their nats do not compare.")
    if lm.model.conditional != run.model.conditional:
        raise InputError("One of the two runs is given titles and the other is not.")
    with about_the_other_run(lm.folder or "lm"):
        return lm.evaluate(documents, progress=progress).per_document.log_likelihood
