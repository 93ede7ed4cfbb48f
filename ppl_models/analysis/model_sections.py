"""The report's second part: how the model fares. Whatever is slow takes a sample, and says so."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from ppl_models.analysis import plots
from ppl_models.analysis.advice import advice
from ppl_models.analysis.collapse import Collapse, collapse
from ppl_models.analysis.components import Components, components
from ppl_models.analysis.contents import Probe, global_means, nearest, probe_of
from ppl_models.analysis.dependence import Dependence, dependence
from ppl_models.analysis.guide_quality import GuideQuality, guide_quality
from ppl_models.analysis.history import history_of
from ppl_models.analysis.reading import Texts
from ppl_models.analysis.sampling import (
    in_one_pass,
    some_of,
    why_no_posterior,
    why_nothing_to_study,
)
from ppl_models.analysis.sections import Section, if_possible, not_measured, of_a_sample
from ppl_models.analysis.surprise import Surprise, surprise
from ppl_models.data.corpus import sources_of
from ppl_models.errors import InputError
from ppl_models.protocol import attribute_of, offered, optional_method
from ppl_models.run.config import ReportConfig
from ppl_models.run.evaluate import documents_trained_on
from ppl_models.run.posterior import Posterior
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.seeding import sample_places
from ppl_models.text.batch import MissingField

_STUDIED, _SHADED, _PROBED = 200, 24, 2000  # documents or pieces
_SAMPLES, _SAMPLE_TOKENS = 3, 60
_SHARED = 12  # numbers that are shown of a latent of the corpus


@dataclass(frozen=True, repr=False)
class _Shared(Shown):
    """The guide's posterior of the latents that all documents share."""

    posterior: Posterior

    title = "The latents of the corpus"

    def tables(self) -> dict[str, pd.DataFrame]:
        found = {}
        for site in self.posterior.by_corpus:
            table = self.posterior.to_pandas(site)
            shown = table.head(_SHARED)
            places = [", ".join(map(str, each)) for each in shown.index]
            some = f" (the first {_SHARED} of {len(table):,})" if len(table) > _SHARED else ""
            found[site + some] = shown.assign(place=places)[["place", "mean", "scale"]]
        return found


def model_sections(
    run: Run, corpus: Any, lm: Run | None, options: ReportConfig, has_topics: bool
) -> Iterator[Section]:
    """`corpus` has the documents as the model keeps them."""
    found, seed = None, options.seed
    if reason := why_nothing_to_study(run, corpus):
        yield from (not_measured(Collapse.title, reason), _training(run))
        if options.guide_documents:
            yield not_measured(GuideQuality.title, reason)
    else:
        is_costly = in_one_pass(run).guide is not run.guide  # its guide runs the decoder
        some, note = _sample(corpus, max(options.decoded, 0 if is_costly else _STUDIED), seed)
        found = collapse(
            run, some, lm=lm, decoded=options.decoded, seed=seed, progress=options.progress
        )
        yield from (_collapse(found, note), _training(run), _guide(run, corpus, options))
    if not why_no_posterior(run, corpus):
        yield from _latents(run, corpus, options, has_topics)
    if optional_method(run.model, "generator_for"):
        yield _samples(run, corpus, seed, from_latents=not reason)
    seen = documents_trained_on(run.model, corpus)
    next_steps = advice(run, found, is_mostly_seen=seen > sources_of(corpus).count / 2)
    yield Section(next_steps.title, next_steps)


def _sample(corpus: Any, most: int, seed: int) -> tuple[Any, str]:
    noun = "pieces" if sources_of(corpus).has_pieces else "documents"
    return some_of(corpus, most, seed)[1], of_a_sample(most, len(corpus), noun)


def _training(run: Run) -> Section:
    section = Section("Training")
    for stage, records in history_of(run).groupby("stage", sort=False):
        for metric in (each for each in ("loss", "kl") if plots.curves_of(records, each)):
            plot = partial(plots.plot_training, stage=stage)
            section.draw(f"The {metric} in the stage {stage}", plot, run, metric)
    if not section.plots:
        section.note = "Not shown. The run has no history with a loss."
    return section


def _collapse(found: Collapse, sampled: str) -> Section:
    section = Section(
        found.title,
        found,
        "The rate is the KL from the prior, and the distortion the loss in reconstruction. The "
        "cost of shuffling is what the decoder loses when one level comes from another document. "
        "Mutual information cannot be measured above its ceiling, the log of the sample's size."
        + sampled,
    )
    if any(len(level.kl_by_dimension) for level in found.levels.values()):
        section.draw("The KL of each dimension", plots.plot_kl_by_dimension, found)
    if found.by_position.se.count():
        section.draw("The KL at each sentence or step", plots.plot_kl_by_position, found)
    return section


def _guide(run: Run, data: Any, options: ReportConfig) -> Section:
    title = GuideQuality.title
    if not options.guide_documents:
        return Section(title, note="Not measured, since it is slow. Pass --guide-documents 8.")
    some = data.sample(options.guide_documents, options.seed)
    found = guide_quality(run, some, seed=options.seed, progress=options.progress)
    section = Section(
        title,
        found,
        "Amortisation is what the ELBO gains when each document's own parameters are refined. "
        "Approximation is what remains to the best estimate of log p(x).",
    )
    if found.per_document.pareto_k.count():
        section.draw("Effective sample sizes and Pareto k", plots.plot_weights, found)
    return section


def probe_section(texts: Texts, by: str, seed: int) -> Section:
    size = len(texts.documents)
    some = texts.take(sample_places(size, _PROBED, seed))
    given = some.weights @ some.mean, pd.Series(some.values(by), dtype=object), some.texts
    section = if_possible(Probe.title, lambda: probe_of(some.site, by, *given, seed))
    section.note = section.note or of_a_sample(_PROBED, size)
    return section


def _latents(run: Run, corpus: Any, options: ReportConfig, has_topics: bool) -> Iterator[Section]:
    some, sampled = _sample(corpus, _STUDIED, options.seed)
    posterior = in_one_pass(run).posterior(some, draws=8, seed=options.seed, progress=False)
    sections = [Section(_Shared.title, _Shared(posterior))] if posterior.by_corpus else []
    if not posterior.by_document:
        sections.append(not_measured(Probe.title, "No latent has one value for each document."))
    else:
        sections += [] if has_topics else [_plain_map(posterior, options.by)]
        sections.append(if_possible("Nearest documents", lambda: nearest(posterior, n=3)))
    if posterior.by_sentence:
        sections.append(if_possible(Dependence.title, lambda: dependence(posterior)))
    for section in sections:
        section.note += sampled
        yield section
    if posterior.by_sentence and any(map(any, posterior.sentences)):  # its steps have texts
        few, sampled = _sample(corpus, _SHADED, options.seed)
        shaded = if_possible(Surprise.title, lambda: surprise(run, few, seed=options.seed))
        shaded.note = shaded.note or (
            "The most and then the least coherent documents. A sentence is darker, and its number "
            f"higher, the further its latent is from what the chain expected, in nats.{sampled}"
        )
        yield shaded


def _plain_map(posterior: Posterior, by: str | None) -> Section:
    site, _ = global_means(posterior)
    section = Section(
        Probe.title, note=f"Each point is a document, at its posterior mean of {site}."
    )
    section.draw(f"A map of {site}", plots.plot_map, posterior, by)
    return section


def _samples(run: Run, corpus: Any, seed: int, from_latents: bool) -> Section:
    title, (_, sources) = "Texts that the model generated", some_of(corpus, _SAMPLES, seed)
    is_conditional = attribute_of(run.model, "conditional", False)
    titles = [each.title or "" for each in sources] if is_conditional else None
    how: dict[str, Any] = {"seed": seed, "max_length": _SAMPLE_TOKENS}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had not ended")  # the note says so
        try:
            like = run.generate(like=sources, **how) if from_latents else []
            try:
                free = run.generate(len(sources), title=titles, **how)
            except MissingField:
                fields = [each.fields for each in sources]
                free = run.generate(len(sources), title=titles, fields=fields, **how)
        except InputError as reason:
            return Section(title, note=f"None. {reason}")
    texts = []
    for source, text in zip(sources, like, strict=False):
        texts.append((f"Row {source.row} of the corpus.", source.text, False))
        texts.append(("Generated from its latents.", text, True))
    texts += [("Generated from the prior.", text, True) for text in free]
    note = (
        "The texts in frames are made up by the model. Nobody wrote them, and they are not in the "
        f"corpus. They are unselected, and cut at {_SAMPLE_TOKENS} tokens."
    )
    return Section(title, note=note, texts=texts)


def gmvae_sections(run: Run, data: Any, options: ReportConfig) -> Iterator[Section]:
    yield _training(run)
    first = if_possible(Components.title, lambda: components(run, data, seed=options.seed))
    if not isinstance(found := first.result, Components):  # it has no layer, or no guide
        yield first
        return
    first.draw("The use of each component", plots.plot_components, found)
    if found.tokens is not None:
        first.draw("Each token's noise against how common it is", plots.plot_noise, found)
    yield first
    if offered(run.model, "impute"):
        if options.guide_documents:
            raise InputError("guide_documents is not for a layer. Judge a GMVAE's own run.")
        _, some = some_of(data, 2 * _SAMPLES, options.seed)
        texts = []
        for each in run.impute(some, masking="b1", seed=options.seed, progress=False):
            texts += [("Given.", each.template, False), ("Filled by the model.", each.text, True)]
        yield Section("Samples", note="With the likeliest words.", texts=texts)
        return
    samples, x = Section("Samples"), data.rows(data.spread(1000))
    drawn = run.sample(len(x), condition=x.condition, noisy=True, seed=options.seed)
    samples.draw("The data beside samples", plots.plot_samples, x.x, drawn)
    yield from (_guide(run, data, options), samples)
