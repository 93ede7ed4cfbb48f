"""`report`: the diagnostics of a run, as one HTML file that needs nothing else."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from ppl_models.analysis import plots
from ppl_models.analysis.collapse import collapse
from ppl_models.analysis.components import components
from ppl_models.analysis.contents import as_labels, field_values, nearest, probe
from ppl_models.analysis.dependence import dependence
from ppl_models.analysis.guide_quality import guide_quality
from ppl_models.analysis.sampling import some_of
from ppl_models.analysis.surprise import surprise
from ppl_models.data.files import OutputFile
from ppl_models.errors import InputError, counted
from ppl_models.recipes.options import Reporting
from ppl_models.runs.abilities import Imputes, ModelsVectors, require_sentences
from ppl_models.runs.posterior import Posterior
from ppl_models.runs.run import Run
from ppl_models.runs.views import Shown, render

_SAMPLES = 3
_SAMPLE_TOKENS = 120
_MOST_VALUES = 200  # of a field that the map is coloured by unasked


@dataclass
class Section:
    title: str
    result: Shown | None = None
    note: str = ""
    plots: dict[str, str] = field(default_factory=dict)  # each PNG in base 64, by its description
    texts: Sequence[tuple[str, str]] = ()

    def draw(self, description: str, plot: Callable[..., object], *given: Any) -> None:
        figure, file = Figure(figsize=(4.8, 3.3), layout="constrained"), io.BytesIO()
        plot(*given, ax=figure.subplots())
        figure.savefig(file, format="png", dpi=150)
        self.plots[description] = base64.b64encode(file.getvalue()).decode()


def report(
    run: Run,
    data: Any,
    out: str | os.PathLike[str],
    *,
    lm: Run | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, str]:
    """Write the page, and return its verdicts by their questions.

    lm: a run of the plain decoder, for `collapse`.
    options: `by`, `guide_documents`, `seed` and `progress`.
    """
    inputs = [*getattr(data, "files", ()), *run.files, *getattr(lm, "files", ())]
    file, parsed = OutputFile(out, overwrite, inputs), Reporting.parse(options)
    is_gmvae = isinstance(run.model, ModelsVectors | Imputes)
    if is_gmvae and (lm is not None or parsed.by is not None):
        raise InputError(f"lm and by are for a model of text with latents, not {run.model.kind}.")
    kept = (run.model if is_gmvae else require_sentences(run.model)).keep(data)
    if len(kept) < 2 or parsed.guide_documents == 1:
        raise InputError("A report takes 2 documents or more, and so does guide_documents.")
    about = _about(run, kept)
    if is_gmvae:
        sections = _of_a_gmvae(run, kept[:], parsed)
    else:
        sections = _of_a_text_model(run, kept[:], lm, parsed)
    sections = [*_training(run), *sections]
    page = render("report.html", title=f"A run of {run.model.kind}", about=about, sections=sections)
    file.write_text(page)
    results = [each.result for each in sections if each.result is not None]
    return {each.title: each.verdict for each in results if each.verdict}


def _about(run: Run, kept: Any) -> str:
    if isinstance(run.model, ModelsVectors):
        return f"On {counted(len(kept), 'vector')}."
    seen = sum(document.digest in run.model.trained_on for document in kept)
    return (
        f"On {counted(len(kept), 'document')}"
        + f"; {len(kept.skipped):,} more were skipped" * bool(kept.skipped)
        + f". The run trained on {seen:,} of them, which flatters it" * bool(seen)
        + ". A figure after ± is a standard error."
    )


def _training(run: Run) -> list[Section]:
    section = Section("Training")
    for stage, last in {record["stage"]: record for record in run.history}.items():
        for metric in ["loss", *["kl"] * any(name.startswith("kl_") for name in last)]:
            plot = partial(plots.plot_training, stage=stage)
            section.draw(f"The {metric} in the stage {stage}", plot, run, metric)
    return [section] if section.plots else []


def _of_a_text_model(run: Run, corpus: Any, lm: Run | None, options: Reporting) -> list[Section]:
    how: dict[str, Any] = {"seed": options.seed, "progress": options.progress}
    posterior = run.posterior(corpus, draws=8, seed=options.seed)
    contents = _contents(posterior, options)  # first, since `by` may be mistyped
    found = collapse(run, corpus, lm=lm, **how)
    first = Section(
        found.title,
        found,
        "The rate is the KL from the prior, and the distortion the loss in reconstruction. The "
        "cost of shuffling is what the decoder loses when one level comes from another document. "
        "Mutual information cannot be measured above its ceiling, the log of the sample's size.",
    )
    first.draw("The KL of each dimension", plots.plot_kl_by_dimension, found)
    if found.by_position.kl.count():
        first.draw("The KL at each sentence", plots.plot_kl_by_position, found)
    shaded = _if_possible("Sentence by sentence", lambda: surprise(run, corpus, seed=options.seed))
    shaded.note = shaded.note or (
        "The most and then the least coherent documents. A sentence is darker, and its number "
        "higher, the further its latent is from what the chain expected, in nats."
    )
    return [
        first,
        _guide(run, corpus, options),
        _if_possible("What depends on what?", lambda: dependence(posterior)),
        shaded,
        *contents,
        _samples(run, corpus, options.seed),
    ]


def _guide(run: Run, data: Any, options: Reporting) -> Section:
    title = "Is the guide good?"
    if not options.guide_documents:
        return Section(title, note="Not measured, since it is slow. Pass --guide-documents 8.")
    some = data.sample(options.guide_documents, options.seed)
    found = guide_quality(
        run, some[: options.guide_documents], seed=options.seed, progress=options.progress
    )
    section = Section(
        title,
        found,
        "Amortisation is what the ELBO gains when each document's own parameters are refined. "
        "Approximation is what remains to the best estimate of log p(x).",
    )
    if found.per_document.pareto_k.count():
        section.draw("Effective sample sizes and Pareto k", plots.plot_weights, found)
    return section


def _contents(posterior: Posterior, options: Reporting) -> list[Section]:
    by, title = options.by or _a_category(posterior), "What do the latents hold?"
    section = Section(title)
    if by is not None:
        field_values(posterior, by)
        section = _if_possible(title, lambda: probe(posterior, by, seed=options.seed))
    section.draw("A map of z_t", plots.plot_map, posterior, by)
    section.draw("The first document's path through the z_i", plots.plot_path, posterior)
    return [section, Section("Nearest documents", nearest(posterior, n=3))]


def _a_category(posterior: Posterior) -> str | None:
    """The first field whose values repeat."""
    most = min(_MOST_VALUES, len(posterior.corpus) / 2)
    fields = posterior.fields()
    return next((name for name in fields if 1 < as_labels(fields[name]).nunique() <= most), None)


def _samples(run: Run, corpus: Any, seed: int) -> Section:
    _, sources = some_of(corpus, _SAMPLES, seed)
    titles = [each.title or "" for each in sources] if run.model.conditional else None
    how: dict[str, Any] = {"seed": seed, "max_length": _SAMPLE_TOKENS}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had not ended")  # the note says so
        like, free = (
            run.generate(like=sources, **how),
            run.generate(len(sources), title=titles, **how),
        )
    texts = []
    for source, text in zip(sources, like, strict=True):
        texts += [(f"Row {source.row}.", source.text), ("From its latents.", text)]
    texts += [("From the prior.", text) for text in free]
    return Section("Samples", note=f"Unselected, and cut at {_SAMPLE_TOKENS} tokens.", texts=texts)


def _of_a_gmvae(run: Run, data: Any, options: Reporting) -> list[Section]:
    found = components(run, data, seed=options.seed)
    first = Section(found.title, found)
    first.draw("The use of each component", plots.plot_components, found)
    if found.tokens is not None:
        first.draw("Each token's noise against how common it is", plots.plot_noise, found)
    if isinstance(run.model, Imputes):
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


def _if_possible(title: str, compute: Callable[[], Shown]) -> Section:
    """If the data or the guide does not allow it, the section says so."""
    try:
        return Section(title, compute())
    except InputError as reason:
        return Section(title, note=f"Not measured. {reason}")
