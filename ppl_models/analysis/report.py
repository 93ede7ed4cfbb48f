"""`report`: what a corpus holds and how the model fares, as one self-contained HTML file."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ppl_models.analysis.corpus_sections import (
    TITLE,
    about_the_corpus,
    corpus_sections,
    field_to_contrast,
)
from ppl_models.analysis.model_sections import gmvae_sections, model_sections, probe_section
from ppl_models.analysis.reading import read_texts
from ppl_models.analysis.sampling import kept_documents, why_no_posterior, why_nothing_to_study
from ppl_models.analysis.sections import Part, Verdicts, gathering, not_measured, page
from ppl_models.analysis.topics import Topics, given_or_found, topics_of
from ppl_models.data.corpus import counted_documents, sources_of
from ppl_models.data.document import Document
from ppl_models.data.files import OutputFile
from ppl_models.errors import InputError, counted
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.protocol import kind_of, offered
from ppl_models.run.config import ReportConfig, TopicsConfig
from ppl_models.run.documents import kept_by
from ppl_models.run.evaluate import documents_trained_on
from ppl_models.run.run import Run

_HEALTH = "The model's health"
_USUAL = ReportConfig.model_construct()


def report(
    run: Run,
    data: Any,
    out: str | os.PathLike[str],
    *,
    lm: Run | None = None,
    by: str | None = None,
    topics: Topics | int | None = None,
    cluster: str | None = None,
    decoded: int = _USUAL.decoded,
    guide_documents: int = _USUAL.guide_documents,
    overwrite: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Verdicts:
    """Write one HTML file on what a corpus holds, the model's health, and what to do next.

    Topics and contrasts take all documents. A slow section takes a sample, and says of what size.

    Args:
        run: Of any model. A section that does not apply to it says why.
        data: A corpus, or whatever else the model takes.
        out: The file.
        lm: A run of the plain decoder, for `collapse`.
        by: The field to contrast and predict, if not the first whose values repeat.
        topics: Existing ones, which are not fitted again, or how many to find.
        cluster: As for `contrast`.
        decoded: How many documents or pieces the decoder reads for `collapse`.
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
        topics=topics.k if isinstance(topics, Topics) else topics,
        cluster=cluster,
        decoded=decoded,
        guide_documents=guide_documents,
        seed=seed,
        progress=progress,
    )
    inputs = [*getattr(data, "files", ()), *run.files, *getattr(lm, "files", ())]
    file, kind = OutputFile(out, overwrite, inputs), kind_of(run.model)
    is_gmvae = isinstance(run.model, GMVAE) or offered(run.model, "components")
    if is_gmvae and (lm is not None or parsed.changed("by", "topics", "cluster")):
        raise InputError(f"lm, by and topics are for a model of text with latents, not {kind}.")
    data = list(data) if isinstance(data, Iterator) else data  # it is read twice
    kept = kept_by(run.model, data)
    if sources_of(kept).count < 2 or parsed.guide_documents == 1:
        raise InputError("A report takes 2 documents or more, and so does guide_documents.")
    with gathering(progress) as gather:
        if is_gmvae:
            parts = [Part(_HEALTH, _about(run, kept), gather(gmvae_sections(run, kept[:], parsed)))]
        else:
            _require_usable(run, kept[:], lm, parsed)
            found = _topics(run, data, kept[:], topics, parsed)
            if isinstance(found, str):
                holds, probes = Part(TITLE, "", [not_measured(Topics.title, found)]), []
            else:
                holds = Part(
                    TITLE, about_the_corpus(found.texts), gather(corpus_sections(found, parsed))
                )
                by = field_to_contrast(found.texts, parsed)
                probes = [] if by is None else [probe_section(found.texts, by, seed)]
            health = model_sections(run, kept[:], lm, parsed, isinstance(found, Topics))
            parts = [holds, Part(_HEALTH, _about(run, kept), gather(chain(probes, health)))]
    file.write_text(page(_name_of(data) or f"A run of {kind}", parts))
    return Verdicts(parts)


def corpus_report(topics: Topics, corpus: Any, options: TopicsConfig) -> str:
    """The report's first part alone, for a run whose decoder has not trained."""
    with gathering(options.progress) as gather:
        sections = gather(corpus_sections(topics, options))
    return page(_name_of(corpus), [Part(TITLE, about_the_corpus(topics.texts), sections)])


def _name_of(data: Any) -> str:
    return ", ".join(sorted(each.name for each in getattr(data, "files", ())))


def _require_usable(run: Run, kept: Any, lm: Run | None, options: ReportConfig) -> None:
    if not (reason := why_nothing_to_study(run, kept)):
        kept_documents(run, kept, least=2)  # it names the fault of a wrong guide
    elif lm is not None:
        raise InputError(f"{reason} Leave out lm.")
    if (reason := why_no_posterior(run, kept)) and (unused := options.changed("by", "topics")):
        raise InputError(f"{reason} Leave out {unused[0]}.")


def _topics(
    run: Run, whole: Any, kept: Any, given: Topics | int | None, options: ReportConfig
) -> Topics | str:
    """The topics, or why there are none."""
    if isinstance(given, Topics):
        return given_or_found(run, whole, given, options.seed)
    if reason := why_no_posterior(run, kept):
        return reason
    if not isinstance(kept[0], Document | str):
        return "The documents are not texts."
    try:
        texts = read_texts(run, whole, options.seed)
    except InputError as error:  # such as that no guide gives one vector for each text
        return str(error)
    field_to_contrast(texts, options)  # first, since it may be mistyped
    return topics_of(texts, options.topics, options.seed)


def _about(run: Run, kept: Any) -> str:
    subject = f"This part is for whoever trains the model, a run of {kind_of(run.model)}. It is"
    if isinstance(run.model, GMVAE):
        return f"{subject} on {counted(len(kept), 'vector')}."
    seen = documents_trained_on(run.model, kept)
    return (
        f"{subject} on {counted_documents(kept)}"
        + (f"; {len(kept.skipped):,} more were skipped" if kept.skipped else "")
        + (f". The run trained on {seen:,} of them, which flatters it" if seen else "")
        + ". A figure after ± is a standard error."
    )
