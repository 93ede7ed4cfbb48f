"""`Run.posterior`: draw each document's latents, from its guide or by annealing."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.data.items import digest_of
from ppl_models.errors import InputError, counted, warn
from ppl_models.infer.ais.annealing import Annealer, searching
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import effort_for
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.sites import model_faults, takes_particles
from ppl_models.infer.enumeration import draw_enumerated
from ppl_models.infer.importance import effective_size, pareto_k, resampled
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.structure import Structure, sampled_latents, step_texts, structure_of
from ppl_models.infer.traces import (
    Guide,
    Site,
    Sites,
    no_guide,
    plates_of,
    run_sites,
    run_trace,
    site_moments,
    value_moments,
    values_of,
)
from ppl_models.progress import progress_bar
from ppl_models.protocol import Model, attribute_of, kind_of
from ppl_models.run.config import PosteriorConfig
from ppl_models.run.documents import kept_by, lengths_of
from ppl_models.run.posterior import Latent, Posterior, Weights
from ppl_models.run.scores import TOLERATED, LooseWarning
from ppl_models.seeding import derive_seed, seeded

FOR_MOMENTS, _FEWEST_FOR_MOMENTS = 128, 16  # draws
_MOST_STEPS = 8192  # over all of those draws


def draws_for(steps: int, most: int = FOR_MOMENTS) -> int:
    """For estimating moments. A very long document gets fewer, since they are made at once."""
    return min(most, max(_MOST_STEPS // max(steps, 1), _FEWEST_FOR_MOMENTS))


def seeded_by(document: Any, seed: int, device: torch.device) -> AbstractContextManager[None]:
    """A random stream of the document's own, so that its copies get the same numbers anywhere."""
    return seeded(derive_seed(seed, digest_of(document)), device)


@torch.no_grad()
def posterior(model: Model, guide: Guide | None, data: Any, config: PosteriorConfig) -> Posterior:
    kept, device = kept_by(model, data), device_of(model, guide)
    found, weights, steps = [], [], []
    is_annealed = config.method == "ais" and guide is not None  # without one, the draws are exact
    with evaluating(model, guide, None):
        structure, vectorized = _checked(model, guide, collated(model, kept[:1], device))
        model_adds = bool(structure.names("enumerated") or structure.names("derived"))
        shown = is_annealed and config.progress
        for document in progress_bar(
            iterable=kept, desc="annealing", unit="doc", disable=not shown
        ):
            with seeded_by(document, config.seed, device):
                batch = collated(model, [document], device)
                steps.append(step_texts(model, batch, structure))
                count, ess = max(config.draws, draws_for(len(steps[-1]))), None
                if is_annealed:
                    runs, own = _annealed(model, guide, batch, config.draws, count, vectorized)
                    weights.append(own)
                    ess = own.diagnostics["ess"]
                else:
                    runs = _guided(guide or no_guide, batch, count, vectorized)
                latents = _of_one(model, batch, runs, count, vectorized, model_adds, ess)
            found.append({name: _alone(*each, config.draws) for name, each in latents.items()})
    if (loose := sum(each.diagnostics["loose"] for each in weights)) > TOLERATED * len(kept):
        warn(
            f"For {loose:,} of {counted(len(kept), 'document')}, annealing is loose, so the draws "
            "do not show the whole posterior. Ask for more draws.",
            LooseWarning,
        )
    sentences = steps if structure.step_mask is not None else []
    sites, by_sentence = _collected(found, [*map(len, sentences)])
    kl_names: dict[str, str] = attribute_of(model, "kl_names", {})
    levels = {site: name.removeprefix("kl_") for site, name in kl_names.items()}
    lengths = lengths_of(model, kept)
    return Posterior(kept, sites, sentences, by_sentence, weights or None, lengths, levels)


def _collected(
    documents: list[dict[str, Latent]], steps: list[int]
) -> tuple[dict[str, Latent], list[str]]:
    """Each site over all documents, and the names of those that have a vector for each step."""
    sites, by_step = {}, []
    for name in dict.fromkeys(name for own in documents for name in own):
        each: list[Any] = [own.get(name) for own in documents]
        mean, scale, draws = ([one and one[at] for one in each] for at in range(3))
        shapes = [None if one is None else one.shape[1:] for one in draws]
        sites[name] = Latent(mean, scale, draws)
        if [shape[0] if shape and len(shape) > 1 else None for shape in shapes] == steps:
            by_step.append(name)
        elif None not in shapes and len({*shapes}) == 1:
            sites[name] = Latent(torch.stack(mean), torch.stack(scale), torch.stack(draws, 1))
    return sites, by_step


def _checked(model: Model, guide: Guide | None, batch: Any) -> tuple[Structure, bool]:
    """The model's structure, and whether the pair takes particles."""
    structure = structure_of(model, batch)
    if not (structure.names("latent") or structure.names("enumerated")):
        raise InputError(f"A model of the kind {kind_of(model)} has no latents, so no posterior.")
    sampled_latents(model, guide, batch)
    with seeded(0, device_of(model, guide)):
        if faults := [*model_faults(model, batch)]:
            raise GuideError(faults[:1])
        return structure, takes_particles(model, guide or no_guide, batch)


def _derived(trace: Trace) -> Sites:
    """The sites of `pyro.deterministic`."""
    return {k: s for k, s in trace.nodes.items() if s.get("infer", {}).get("_deterministic")}


def _guided(guide: Guide, batch: Any, count: int, vectorized: bool) -> list[Sites]:
    """One run with all of the draws as its particles, or else a run for each."""
    return [run_sites(guide, batch, size) for size in ([count] if vectorized else [None] * count)]


def _annealed(
    model: Model, guide: Guide, batch: Any, draws: int, count: int, vectorized: bool
) -> tuple[list[Sites], Weights]:
    """As `_guided`, from chains that are resampled. The first `draws` of `count` will be kept."""
    with searching(model):
        size = max(draws, effort_for(Coordinates(model, batch, vectorized)).chains)
        annealer = Annealer(model, guide, batch, size, None, vectorized)
        chains = annealer.forward()
    # The posterior is given every observed site, and not the text alone.
    chains = chains._replace(log_weights=sum(chains.observed.values(), chains.log_weights))
    log_weights = chains.log_weights
    # The copies of a chain stay side by side. So they look like a sampler that stood still, and
    # a tool that reads the draws as a Markov chain, as ArviZ does, sees what they are worth.
    order = torch.randperm(size, device="cpu")
    sources = order[resampled(log_weights[order], draws)[:, 0]]
    sources = sources.roll(int(torch.randint(draws, [], device="cpu")))
    at = torch.cat([sources, resampled(log_weights, count - draws)[:, 0]])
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
    count: int,
    vectorized: bool,
    model_adds: bool,
    ess: Any,
) -> dict[str, tuple[Latent, Site]]:
    """For a batch of one document. `ess` is that of resampled chains, or None for a guide."""
    found = {}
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
