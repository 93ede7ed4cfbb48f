"""`Run.posterior`: draw each document's latents, from its guide or by annealing."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.data.items import digest_of
from ppl_models.errors import InputError, counted
from ppl_models.infer.ais.annealing import Annealer, searching
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import effort_for
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.sites import model_faults, takes_particles
from ppl_models.infer.enumeration import draw_enumerated
from ppl_models.infer.importance import effective_size, pareto_k, resampled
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
from ppl_models.run.config import PosteriorConfig
from ppl_models.run.job import sampled_latents
from ppl_models.run.posterior import Latent, Posterior, Weights
from ppl_models.run.protocol import Model, kept_by, kind_of
from ppl_models.run.scores import TOLERATED, LooseWarning
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.logs import progress_bar

FOR_MOMENTS, _FEWEST_FOR_MOMENTS = 128, 16  # draws
_MOST_SENTENCES = 8192  # over all of those draws


def draws_for(batch: Any, most: int = FOR_MOMENTS) -> int:
    """For estimating moments. A very long document gets fewer, since they are made at once."""
    sentences = batch.sentence_mask.shape[1] if hasattr(batch, "sentence_mask") else 1
    return min(most, max(_MOST_SENTENCES // sentences, _FEWEST_FOR_MOMENTS))


def seeded_by(document: Any, seed: int, device: torch.device) -> AbstractContextManager[None]:
    """A random stream of the document's own, so that its copies get the same numbers anywhere."""
    return seeded(derive_seed(seed, digest_of(document)), device)


@torch.no_grad()
def posterior(model: Model, guide: Guide | None, data: Any, config: PosteriorConfig) -> Posterior:
    kept, device = kept_by(model, data), device_of(model, guide)
    found, weights, sentences = [], [], list[list[str]]()
    is_annealed = config.method == "ais" and guide is not None  # without one, the draws are exact
    with evaluating(model, guide, None):
        first = collated(model, kept[:1], device)
        vectorized, model_adds = _survey(model, guide, first)
        shown = is_annealed and config.progress
        for document in progress_bar(
            iterable=kept, desc="annealing", unit="doc", disable=not shown
        ):
            with seeded_by(document, config.seed, device):
                batch = collated(model, [document], device)
                if is_annealed:
                    runs, own_weights = _annealed(model, guide, batch, config.draws, vectorized)
                    weights.append(own_weights)
                else:
                    runs = _guided(guide or no_guide, batch, config.draws, vectorized)
                ess = weights[-1].diagnostics["ess"] if is_annealed else None
                own = _of_one(model, batch, runs, config.draws, vectorized, model_adds, ess)
            found.append({name: _alone(*each, config.draws) for name, each in own.items()})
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
    if (loose := sum(each.diagnostics["loose"] for each in weights)) > TOLERATED * len(kept):
        warnings.warn(
            f"For {loose:,} of {counted(len(kept), 'document')}, annealing is loose, so the draws "
            "do not show the whole posterior. Ask for more draws.",
            LooseWarning,
            stacklevel=4,
        )
    return Posterior(kept, sites, sentences, by_sentence, weights or None)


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


def _guided(guide: Guide, batch: Any, draws: int, vectorized: bool) -> list[Sites]:
    """One run with all of the draws as its particles, or else a run for each."""
    count = max(draws, draws_for(batch))
    return [run_sites(guide, batch, size) for size in ([count] if vectorized else [None] * count)]


def _annealed(
    model: Model, guide: Guide, batch: Any, draws: int, vectorized: bool
) -> tuple[list[Sites], Weights]:
    """As `_guided`, from chains that are resampled by their weights."""
    with searching(model):
        count = max(draws, effort_for(Coordinates(model, batch, vectorized)).chains)
        annealer = Annealer(model, guide, batch, count, None, vectorized)
        chains = annealer.forward()
    # The posterior is given every observed site, and not the text alone.
    chains = chains._replace(log_weights=sum(chains.observed.values(), chains.log_weights))
    log_weights = chains.log_weights
    # The copies of a chain stay side by side. So they look like a sampler that stood still, and
    # a tool that reads the draws as a Markov chain, as ArviZ does, sees what they are worth.
    order = torch.randperm(count, device="cpu")
    sources = order[resampled(log_weights[order], draws)[:, 0]]
    sources = sources.roll(int(torch.randint(draws, [], device="cpu")))
    at = torch.cat([sources, resampled(log_weights, max(draws, draws_for(batch)) - draws)[:, 0]])
    latents = annealer.coordinates.latents(chains.x)
    places = [at] if vectorized else at.tolist()
    given = [{name: value[own] for name, value in latents.items()} for own in places]
    runs = [run_sites(model, batch, len(at) if vectorized else None, each) for each in given]
    diagnostics = {
        "log_likelihood": chains.log_likelihood,
        "se": chains.se,
        "ess": effective_size(log_weights),
        "pareto_k": pareto_k(log_weights),
        "loose": chains.loose,
    }
    weights = Weights(log_weights[:, 0], sources, {k: v.item() for k, v in diagnostics.items()})
    return [{name: run[name] for name in latents} for run in runs], weights


def _of_one(
    model: Model,
    batch: Any,
    runs: list[Sites],
    draws: int,
    vectorized: bool,
    model_adds: bool,
    ess: Any,
) -> dict[str, tuple[Latent, Site]]:
    """For a batch of one document. `ess` is that of resampled chains, or None for a guide."""
    count, found = max(draws, draws_for(batch)), {}
    for name, site in runs[0].items():
        values = site["value"] if vectorized else torch.stack([run[name]["value"] for run in runs])
        is_exact = vectorized and ess is None
        mean, scale = site_moments(site) if is_exact else value_moments(values)
        if ess is not None:  # Bessel's correction, for that many independent draws
            scale = scale * (ess / max(ess - 1, 1)) ** 0.5
        is_categorical = site["fn"].has_enumerate_support
        latent = _summary(site, values, count) if is_categorical else Latent(mean, scale, values)
        found[name] = (latent, site)
    if model_adds:
        added = [_added_by(model, batch, count if vectorized else None, values_of(q)) for q in runs]
        for name, site in added[0].items():
            values = (
                site["value"] if vectorized else torch.stack([run[name]["value"] for run in added])
            )
            found[name] = (_summary(site, values, count), site)
    return found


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
