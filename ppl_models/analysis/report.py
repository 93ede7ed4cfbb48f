"""`report`: what a corpus holds and how the model fares, as one self-contained HTML file."""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from ppl_models.analysis import plots
from ppl_models.analysis.advice import advice
from ppl_models.analysis.collapse import Collapse, collapse
from ppl_models.analysis.components import Components, components
from ppl_models.analysis.dependence import Dependence, dependence
from ppl_models.analysis.guide_quality import GuideQuality, guide_quality
from ppl_models.analysis.history import history_of
from ppl_models.analysis.sampling import (
    in_one_pass,
    kept_documents,
    some_of,
    why_no_posterior,
    why_nothing_to_study,
)
from ppl_models.analysis.sections import (
    HOLDS,
    Section,
    corpus_sections,
    if_possible,
    not_measured,
    tables_of,
)
from ppl_models.analysis.surprise import Surprise, surprise
from ppl_models.data.corpus import counted_documents, sources_of
from ppl_models.data.files import OutputFile
from ppl_models.errors import InputError, counted
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.protocol import attribute_of, kind_of, offered, optional_method
from ppl_models.run.config import ReportConfig
from ppl_models.run.documents import kept_by
from ppl_models.run.evaluate import documents_trained_on
from ppl_models.run.posterior import Posterior
from ppl_models.run.run import Run
from ppl_models.run.views import render
from ppl_models.text.batch import MissingField

_READ = 2  # documents that a guide may give the decoder, for each one that is decoded
_SAMPLES = 3
_SAMPLE_TOKENS = 120

_USUAL = ReportConfig.model_construct()


class Verdicts(dict[str, str]):
    """By their questions. `tables` has the DataFrames of what the corpus holds, by name."""

    tables: dict[str, pd.DataFrame]


def report(
    run: Run,
    data: Any,
    out: str | os.PathLike[str],
    *,
    lm: Run | None = None,
    by: str | None = None,
    topics: int | None = None,
    decoded: int = _USUAL.decoded,
    guide_documents: int = _USUAL.guide_documents,
    overwrite: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Verdicts:
    """Write one HTML file on what a corpus holds, the model's health, and what to do next.

    Args:
        run: Of any model. A section that does not apply to it says why.
        data: A corpus, or whatever else the model takes.
        out: The file.
        lm: A run of the plain decoder, for `collapse`.
        by: The field to contrast and predict, if not the first whose values repeat.
        topics: How many. If it is not given, held-out likelihood chooses.
        decoded: How many documents or pieces the decoder reads for `collapse`. All else uses all.
        guide_documents: Run `guide_quality` on this many documents.
        overwrite: Whether to replace an existing file.
        seed: Of every random draw.
        progress: Whether to show progress bars.

    Returns:
        The verdicts, by their questions. Its attribute `tables` has the topics, contrasts, shares
        and outliers as DataFrames.

    Examples:
        >>> "Is it collapsed?" in ppl.analysis.report(run, corpus[:4], "report.html")
        True
    """
    parsed = ReportConfig.of(
        by=by,
        topics=topics,
        decoded=decoded,
        guide_documents=guide_documents,
        seed=seed,
        progress=progress,
    )
    inputs = [*getattr(data, "files", ()), *run.files, *getattr(lm, "files", ())]
    file, kind = OutputFile(out, overwrite, inputs), kind_of(run.model)
    is_gmvae = isinstance(run.model, GMVAE) or offered(run.model, "components")
    if is_gmvae and (lm is not None or parsed.changed("by", "topics")):
        raise InputError(f"lm, by and topics are for a model of text with latents, not {kind}.")
    data = list(data) if isinstance(data, Iterator) else data  # it is read twice
    kept = kept_by(run.model, data)
    if sources_of(kept).count < 2 or parsed.guide_documents == 1:
        raise InputError("A report takes 2 documents or more, and so does guide_documents.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="(matplotlib|nltk|numpy|pandas|scipy|sklearn)")
        warnings.filterwarnings("ignore", "Glyph .* missing|.*does not support .* natively")
        if is_gmvae:
            holds, health = list[Section](), [_training(run), *_of_a_gmvae(run, kept[:], parsed)]
        else:
            holds, health = _of_any_model(run, data, kept[:], lm, parsed)
    parts = {"What the corpus holds": holds, "The model's health": health}
    title, about = f"A run of {kind}", _about(run, kept)
    file.write_text(render("report.html", title=title, about=about, parts=parts))
    results = [each.result for each in (*holds, *health) if each.result is not None]
    verdicts = Verdicts({each.title: each.verdict for each in results if each.verdict})
    verdicts.tables = tables_of(holds)
    return verdicts


def _about(run: Run, kept: Any) -> str:
    if isinstance(run.model, GMVAE):
        return f"On {counted(len(kept), 'vector')}."
    seen = documents_trained_on(run.model, kept)
    return (
        f"On {counted_documents(kept)}"
        + (f"; {len(kept.skipped):,} more were skipped" if kept.skipped else "")
        + (f". The run trained on {seen:,} of them, which flatters it" if seen else "")
        + ". A figure after ± is a standard error."
    )


def _training(run: Run) -> Section:
    section = Section("Training")
    for stage, records in history_of(run).groupby("stage", sort=False):
        for metric in (each for each in ("loss", "kl") if plots.curves_of(records, each)):
            plot = partial(plots.plot_training, stage=stage)
            section.draw(f"The {metric} in the stage {stage}", plot, run, metric)
    if not section.plots:
        section.note = "Not shown. The run has no history with a loss."
    return section


def _of_any_model(
    run: Run, whole: Any, corpus: Any, lm: Run | None, options: ReportConfig
) -> tuple[list[Section], list[Section]]:
    """`whole` has the documents as they were given, and `corpus` as the model keeps them."""
    reason = why_nothing_to_study(run, corpus)
    if reason and lm is not None:
        raise InputError(f"{reason} Leave out lm.")
    if not reason:
        kept_documents(run, corpus, least=2)  # it names the fault of a wrong guide
    holds, posterior = _what_it_holds(run, whole, corpus, options)  # first: `by` may be mistyped
    if reason:
        found = None
        health = [not_measured(Collapse.title, reason), _training(run)]
        health += [not_measured(GuideQuality.title, reason)] if options.guide_documents else []
    else:
        how: dict[str, Any] = {"seed": options.seed, "progress": options.progress}
        is_costly = in_one_pass(run).guide is not run.guide  # its guide runs the decoder
        _, some = some_of(
            corpus, _READ * options.decoded if is_costly else len(corpus), options.seed
        )
        found = collapse(run, some, lm=lm, decoded=options.decoded, **how)
        health = [_collapse(found), _training(run), _guide(run, corpus, options)]
    if posterior is not None and posterior.by_sentence:
        health += _sentences(run, posterior, options.seed)
    if optional_method(run.model, "generator_for"):
        health.append(_samples(run, corpus, options.seed, from_latents=not reason))
    seen = documents_trained_on(run.model, corpus)
    next_steps = advice(run, found, is_mostly_seen=seen > sources_of(corpus).count / 2)
    return holds, [*health, Section(next_steps.title, next_steps)]


def _what_it_holds(
    run: Run, whole: Any, corpus: Any, options: ReportConfig
) -> tuple[list[Section], Posterior | None]:
    if reason := why_no_posterior(run, corpus):
        if unused := options.changed("by", "topics"):
            raise InputError(f"{reason} Leave out {unused[0]}.")
        return [not_measured(HOLDS, reason)], None
    posterior = in_one_pass(run).posterior(corpus, draws=8, seed=options.seed)
    return corpus_sections(run, whole, posterior, options), posterior


def _collapse(found: Collapse) -> Section:
    section = Section(
        found.title,
        found,
        "The rate is the KL from the prior, and the distortion the loss in reconstruction. The "
        "cost of shuffling is what the decoder loses when one level comes from another document. "
        "Mutual information cannot be measured above its ceiling, the log of the sample's size.",
    )
    if any(len(level.kl_by_dimension) for level in found.levels.values()):
        section.draw("The KL of each dimension", plots.plot_kl_by_dimension, found)
    if found.by_position.se.count():
        section.draw("The KL at each sentence or step", plots.plot_kl_by_position, found)
    return section


def _sentences(run: Run, posterior: Posterior, seed: int) -> list[Section]:
    depends = if_possible(Dependence.title, lambda: dependence(posterior))
    if not any(map(any, posterior.sentences)):
        return [depends]  # its steps have no texts to shade
    shaded = if_possible(Surprise.title, lambda: surprise(run, posterior.corpus, seed=seed))
    shaded.note = shaded.note or (
        "The most and then the least coherent documents. A sentence is darker, and its number "
        "higher, the further its latent is from what the chain expected, in nats."
    )
    return [depends, shaded]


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


def _samples(run: Run, corpus: Any, seed: int, from_latents: bool) -> Section:
    _, sources = some_of(corpus, _SAMPLES, seed)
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
            return Section("Samples", note=f"None. {reason}")
    texts = []
    for source, text in zip(sources, like, strict=False):
        texts += [(f"Row {source.row}.", source.text), ("From its latents.", text)]
    texts += [("From the prior.", text) for text in free]
    return Section("Samples", note=f"Unselected, and cut at {_SAMPLE_TOKENS} tokens.", texts=texts)


def _of_a_gmvae(run: Run, data: Any, options: ReportConfig) -> list[Section]:
    first = if_possible(Components.title, lambda: components(run, data, seed=options.seed))
    if not isinstance(found := first.result, Components):  # it has no layer, or no guide
        return [first]
    first.draw("The use of each component", plots.plot_components, found)
    if found.tokens is not None:
        first.draw("Each token's noise against how common it is", plots.plot_noise, found)
    if offered(run.model, "impute"):
        if options.guide_documents:
            raise InputError("guide_documents is not for a layer. Judge a GMVAE's own run.")
        _, some = some_of(data, 2 * _SAMPLES, options.seed)
        filled = run.impute(some, masking="b1", seed=options.seed, progress=False)
        texts = [pair for e in filled for pair in (("Given.", e.template), ("Filled.", e.text))]
        return [first, Section("Samples", note="With the likeliest words.", texts=texts)]
    samples, x = Section("Samples"), data.rows(data.spread(1000))
    drawn = run.sample(len(x), condition=x.condition, noisy=True, seed=options.seed)
    samples.draw("The data beside samples", plots.plot_samples, x.x, drawn)
    return [first, _guide(run, data, options), samples]
