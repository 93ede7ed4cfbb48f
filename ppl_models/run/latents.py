"""`Run.posterior`: draw each document's latents, from its guide or by annealing."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl_models.data.items import digest_of
from ppl_models.errors import InputError, counted, warn
from ppl_models.infer.ais.annealing import Annealer, searching
from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import effort_for
from ppl_models.infer.ais.slots import NothingToAnneal
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.sites import model_faults, takes_particles
from ppl_models.infer.enumeration import draw_enumerated, with_enumerated
from ppl_models.infer.importance import effective_size, pareto_k, resampled
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.structure import sampled_latents, step_texts, structure_of
from ppl_models.infer.traces import (
    Guide,
    Program,
    Sites,
    as_particles,
    is_derived,
    latents_of,
    no_guide,
    run_sites,
    run_trace,
    values_of,
)
from ppl_models.progress import progress_bar
from ppl_models.protocol import Model, attribute_of, kind_of
from ppl_models.run.config import PosteriorConfig
from ppl_models.run.documents import kept_by, lengths_of
from ppl_models.run.groups import require_documents_apart, without_padding
from ppl_models.run.observations import observations_for
from ppl_models.run.posterior import Posterior, Weights
from ppl_models.run.scores import TOLERATED, LooseWarning
from ppl_models.run.summaries import Drawn, Own, collected, of_document, summarised
from ppl_models.seeding import RowStreams, derive_seed, seeded

FOR_MOMENTS, _FEWEST_FOR_MOMENTS = 128, 16  # draws
_MOST_STEPS = 8192  # over all of those draws
_SENTENCES_AT_ONCE = 128  # each with all of its draws
_CHAINS_A_CORPUS_DRAW = 4  # at least


def draws_for(steps: int, most: int = FOR_MOMENTS) -> int:
    """For estimating moments. A very long document gets fewer, since they are made at once."""
    return min(most, max(_MOST_STEPS // max(steps, 1), _FEWEST_FOR_MOMENTS))


def seeded_by(document: Any, seed: int, device: torch.device) -> AbstractContextManager[None]:
    """A random stream of the document's own, so that its copies get the same numbers anywhere."""
    return seeded(derive_seed(seed, digest_of(document)), device)


@torch.no_grad()
def posterior(model: Model, guide: Guide | None, data: Any, config: PosteriorConfig) -> Posterior:
    kept = kept_by(model, data)
    documents: list[Any] = [None] * len(kept)
    with evaluating(model, guide, None):
        sampler = _Sampler(model, guide, kept, config)
        shown = sampler.anneals and config.progress
        groups = sampler.groups(kept)
        for places in progress_bar(
            iterable=groups, desc="annealing", unit="doc", disable=not shown
        ):
            for at, own in zip(places, sampler.of(list(kept.take(places))), strict=True):
                documents[at] = own
    weights = [each.weights for each in documents if each.weights is not None]
    if (loose := sum(each.diagnostics["loose"] for each in weights)) > TOLERATED * len(kept):
        warn(
            f"For {loose:,} of {counted(len(kept), 'document')}, annealing is loose, so the draws "
            "do not show the whole posterior. Ask for more draws.",
            LooseWarning,
        )
    kl_names: dict[str, str] = attribute_of(model, "kl_names", {})
    sites, sentences, by_sentence = collected(documents, kl_names)
    shared, _, _ = collected([Own(sampler.corpus_summary(), [])], kl_names, is_corpus=True)
    return Posterior(
        corpus=kept,
        sites=sites | shared,
        sentences=sentences,
        by_sentence=by_sentence,
        weights=weights or None,
        lengths=lengths_of(model, kept),
        levels={site: name.removeprefix("kl_") for site, name in kl_names.items()},
        by_corpus=list(shared),
        observations=observations_for(
            model, kept, documents, sampler.corpus_summary(), config.seed
        ),
    )


class _Sampler:
    """Of one pair's posteriors. It holds the draws of the corpus's latents, which all share."""

    def __init__(
        self, model: Model, guide: Guide | None, kept: Any, config: PosteriorConfig
    ) -> None:
        self.model, self.guide, self.config = model, guide or no_guide, config
        self.device = device = device_of(model, guide)
        batch = collated(model, kept[:1], device)
        self.structure = structure = structure_of(model, batch)
        if not (structure.names("latent") or structure.names("enumerated")):
            raise InputError(
                f"A model of the kind {kind_of(model)} has no latents, so no posterior."
            )
        sampled_latents(model, guide, batch)
        with seeded(0, device):
            if faults := [*model_faults(model, batch)]:
                raise GuideError(faults[:1])
            require_documents_apart(model, guide, kept, structure)
            self.vectorized = takes_particles(model, self.guide, batch)
            self.anneals = config.method == "ais" and _has_a_use_for_annealing(model, guide, batch)
        # Annealing sums out what the guide enumerates, so those sites are drawn afterwards too.
        self.summed_out = (
            structure_of(self.guide, batch).names("enumerated") if self.anneals else []
        )
        self.model_adds = (
            structure.names("enumerated") + structure.names("derived") + self.summed_out
        )
        self.corpus: dict[str, Drawn] = {}
        if latents := structure.names("latent", "corpus"):
            twice = structure_of(model, collated(model, kept.take([0, 0]), device)).sites
            derived = (k for k in structure.names("derived") if twice[k] == structure.sites[k])
            with seeded(derive_seed(config.seed, "corpus"), device):
                drawn = self._guided(batch, max(config.draws, FOR_MOMENTS))
            self.corpus = {name: drawn[name] for name in (*latents, *derived)}

    def groups(self, kept: Any) -> Sequence[list[int]]:
        """The places of documents that are drawn together."""
        if self.vectorized and not (self.anneals or self.model_adds):
            return list(without_padding(self.model, kept, _SENTENCES_AT_ONCE))
        return [[at] for at in range(len(kept))]

    def of(self, documents: list[Any]) -> list[Own]:
        """Each document has a random stream of its own, so the others do not change its draws."""
        config, batch = self.config, collated(self.model, documents, self.device)
        steps = step_texts(self.model, batch, self.structure, len(documents))
        count, weights = max(config.draws, draws_for(len(steps[0]))), None
        if len(documents) > 1:
            seeds = [derive_seed(config.seed, digest_of(each)) for each in documents]
            with seeded(0, self.device), RowStreams(seeds, count, self.device) as streams:
                drawn = self._guided(batch, count)
            if not streams.served_every_draw:
                return [own for each in documents for own in self.of([each])]
        else:
            with seeded_by(documents[0], config.seed, self.device):
                if self.anneals:
                    drawn, weights = self._annealed(batch, count)
                else:
                    drawn = self._guided(batch, count)
        own = {name: each for name, each in drawn.items() if name not in self.corpus}
        return [
            Own(of_document(own, self.structure.plate, at, config.draws), texts, weights)
            for at, texts in enumerate(steps)
        ]

    def corpus_summary(self) -> dict[str, Drawn]:
        return of_document(self.corpus, None, 0, self.config.draws)

    def _guided(self, batch: Any, count: int) -> dict[str, Drawn]:
        given = self._corpus_draws(torch.arange(count, device="cpu"))
        runs = [
            {k: site for k, site in run.items() if not site["infer"].get("is_auxiliary")}
            for run in map(latents_of, self._runs(self.guide, batch, count, given))
        ]
        return self._completed(batch, runs, count, given, None)

    def _annealed(self, batch: Any, count: int) -> tuple[dict[str, Drawn], Weights]:
        """From chains that are resampled. The first `draws` of `count` will be kept."""
        model, guide, draws = self.model, self.guide, self.config.draws
        with searching(model):
            size = max(draws, effort_for(Coordinates(model, batch, self.vectorized, guide)).chains)
            if self.corpus:
                size = draws * max(size // draws, _CHAINS_A_CORPUS_DRAW)
            annealer = Annealer(model, guide, batch, size, None, self.vectorized)
            corpus = self._corpus_draws(torch.arange(size, device="cpu") % draws)
            chains = annealer.forward(corpus)
            latents = annealer.coordinates.latents(chains.x) | corpus
        # The posterior is given every observed site, and not the text alone.
        chains = chains._replace(log_weights=sum(chains.observed.values(), chains.log_weights))
        log_weights = chains.log_weights
        at = (_within_corpus_draws if corpus else _side_by_side)(log_weights, draws, count)
        given = {name: values[at] for name, values in latents.items()}
        runs = [
            {name: run[name] for name in given if name not in corpus}
            for run in self._runs(model, batch, count, given)
        ]
        figures = {
            "log_likelihood": chains.log_likelihood,
            "se": chains.se,
            "ess": effective_size(log_weights),
            "pareto_k": pareto_k(log_weights),
            "loose": chains.loose,
        }
        diagnostics = {name: each.item() for name, each in figures.items()}
        shared = {name: given[name] for name in corpus}
        drawn = self._completed(batch, runs, count, shared, diagnostics["ess"])
        return drawn, Weights(log_weights[:, 0], at[:draws], diagnostics)

    def _corpus_draws(self, places: Tensor) -> dict[str, Tensor]:
        names = self.structure.names("latent", "corpus") if self.corpus else []
        return {name: self.corpus[name].latent.draws[places] for name in names}

    def _givens(self, count: int, draws: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """For one run with all of the draws as its particles, or else for a run of each."""
        if not self.vectorized:
            return [{name: each[at] for name, each in draws.items()} for at in range(count)]
        sites = {name: each.site for name, each in self.corpus.items()}
        return [{k: as_particles(e, sites[k]) if k in sites else e for k, e in draws.items()}]

    def _runs(
        self, program: Program, batch: Any, count: int, draws: Mapping[str, Tensor]
    ) -> Iterable[Sites]:
        run = partial(run_sites, program, batch, count if self.vectorized else None)
        return map(run, self._givens(count, draws))

    def _completed(
        self, batch: Any, runs: list[Sites], count: int, corpus: Mapping[str, Tensor], ess: Any
    ) -> dict[str, Drawn]:
        """The runs' latents, and the model's enumerated and derived sites at those values."""
        found = {
            name: summarised([run[name] for run in runs], count, self.vectorized, ess)
            for name in runs[0]
        }
        if self.model_adds:
            pairs = zip(runs, self._givens(count, corpus), strict=True)
            added = [self._added(batch, count, values_of(run) | shared) for run, shared in pairs]
            single = structure_of(self.model, batch).sites
            for name in added[0]:
                sites = [run[name] for run in added]
                found[name] = summarised(sites, count, self.vectorized, shape=single[name].shape)
        return found

    def _added(self, batch: Any, count: int, given: dict[str, Tensor]) -> Sites:
        """The enumerated sites, drawn from their exact posterior, and the deterministic ones."""
        particles = count if self.vectorized else None
        model = with_enumerated(self.model, self.summed_out)
        drawn = draw_enumerated(model, batch, particles, given)
        nodes = run_trace(self.model, batch, particles, given | drawn).nodes
        derived = (k for k, site in nodes.items() if site["type"] == "sample" and is_derived(site))
        return {name: nodes[name] for name in (*drawn, *derived)}


def _has_a_use_for_annealing(model: Model, guide: Guide | None, batch: Any) -> bool:
    """If no document has a continuous latent, its draws are exact without it."""
    with suppress(NothingToAnneal), searching(model):
        return guide is not None and bool(Coordinates(model, batch, guide=guide).slots)
    return False


def _side_by_side(log_weights: Tensor, draws: int, count: int) -> Tensor:
    """`count` chains by their weights. Among the first `draws`, a chain's copies are neighbours.

    So they look like a sampler that stood still, and a tool that reads the draws as a Markov chain,
    as ArviZ does, sees what they are worth.
    """
    order = torch.randperm(len(log_weights), device="cpu")
    sources = order[resampled(log_weights[order], draws)[:, 0]]
    sources = sources.roll(int(torch.randint(draws, [], device="cpu")))
    return torch.cat([sources, resampled(log_weights, count - draws)[:, 0]])


def _within_corpus_draws(log_weights: Tensor, draws: int, count: int) -> Tensor:
    """For each draw of the corpus's latents in turn, one of the chains that were given it."""
    chances = log_weights.view(-1, draws).T.nan_to_num().softmax(1)
    rounds = torch.multinomial(chances, -(-count // draws), replacement=True).T
    return (rounds * draws + torch.arange(draws, device="cpu")).flatten()[:count]
