"""A section of the report, and those that say what the corpus holds."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ppl_models.analysis import plots
from ppl_models.analysis.contents import Probe, field_values, global_means, nearest, probe
from ppl_models.analysis.contrast import Contrast, contrast_of, groups_of
from ppl_models.analysis.corpus_map import MOST_POINTS, CorpusMap, corpus_map
from ppl_models.analysis.outliers import ODD, outliers_of
from ppl_models.analysis.reading import Texts, read_texts
from ppl_models.analysis.topics import Topics, topics_of
from ppl_models.data.document import Document
from ppl_models.data.fields import date_order, is_date, is_number_or_date, label_of
from ppl_models.errors import InputError
from ppl_models.run.config import ReportConfig
from ppl_models.run.posterior import Posterior
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_MOST_VALUES = 200  # of a field that is contrasted unasked
_CONTRASTS = 3  # the commonest values, each against all others
_MANY = 12  # distinct numbers, above which they are a scale and not groups
_SHARED = 12  # numbers that are shown of a latent of the corpus

HOLDS = Probe.title


@dataclass
class Section:
    title: str
    result: Shown | None = None
    note: str = ""
    plots: dict[str, str] = field(default_factory=dict)  # each PNG in base 64, by its description
    texts: Sequence[tuple[str, str]] = ()
    data: dict[str, pd.DataFrame] = field(default_factory=dict)  # for the caller, by name
    map: CorpusMap | None = None

    def draw(self, description: str, plot: Callable[..., object], *given: Any) -> None:
        figure, file = Figure(figsize=(4.8, 3.3), layout="constrained"), io.BytesIO()
        plot(*given, ax=figure.subplots())
        figure.savefig(file, format="png", dpi=150)
        self.plots[description] = base64.b64encode(file.getvalue()).decode()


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


def not_measured(title: str, reason: object) -> Section:
    return Section(title, note=f"Not measured. {reason}")


def if_possible(title: str, compute: Callable[[], Shown]) -> Section:
    """If the data or the guide does not allow it, the section says so."""
    try:
        return Section(title, compute())
    except InputError as reason:
        return not_measured(title, reason)


def corpus_sections(
    run: Run, corpus: Any, posterior: Posterior, options: ReportConfig
) -> list[Section]:
    if options.by is not None:
        field_values(posterior, options.by)
    shared = [Section(_Shared.title, _Shared(posterior))] if posterior.by_corpus else []
    return [*_of_documents(run, corpus, posterior, options), *shared]


def _of_documents(
    run: Run, corpus: Any, posterior: Posterior, options: ReportConfig
) -> list[Section]:
    if not posterior.by_document:
        return [not_measured(HOLDS, "No latent has one value for each document.")]
    neighbours = if_possible("Nearest documents", lambda: nearest(posterior, n=3))
    if not isinstance(posterior.corpus[0], Document | str):
        return [_plain_map(posterior, None), neighbours]
    try:
        texts = read_texts(run, corpus, options.seed)
    except InputError as reason:  # such as that no guide gives one vector for each text
        return [not_measured(Topics.title, reason), _plain_map(posterior, options.by), neighbours]
    found, by = topics_of(texts, options.topics, options.seed), options.by or _a_category(texts)
    odd = outliers_of(texts, options.seed)
    some = f" It shows a random {MOST_POINTS:,}." if len(texts.texts) > MOST_POINTS else ""
    return [
        Section(found.title, found, data={"topics": found.table.reset_index()}),
        Section(
            "A map of the documents",
            note="Point at a document, or tap it, to read it. Near points have like latents, but "
            f"the distances between groups mean little.{some}",
            map=corpus_map(found, options.seed),
        ),
        *([] if by is None else _by_a_field(found, posterior, by, options.seed)),
        Section(
            odd.title,
            odd,
            f"A score counts deviations from the median document. From {ODD:g}, one stands out.",
            data={"outliers": odd.table.drop(columns="text")},
        ),
        neighbours,
    ]


def _plain_map(posterior: Posterior, by: str | None) -> Section:
    site, _ = global_means(posterior)
    section = Section(HOLDS, note=f"Each point is a document, at its posterior mean of {site}.")
    section.draw(f"A map of {site}", plots.plot_map, posterior, by)
    return section


def tables_of(sections: Sequence[Section]) -> dict[str, pd.DataFrame]:
    names = dict.fromkeys(name for each in sections for name in each.data)
    return {
        name: pd.concat([e.data[name] for e in sections if name in e.data], ignore_index=True)
        for name in names
    }


def _by_a_field(topics: Topics, posterior: Posterior, by: str, seed: int) -> Iterator[Section]:
    values = [each for each in topics.texts.values(by) if label_of(each)]
    counts = Counter(map(label_of, values))
    is_scale = all(map(is_number_or_date, values)) and len(counts) > 2
    if is_scale:
        section = Section(f"Along {by}", data={"shares": topics.shares(by)})
        section.note = "The topics whose shares move most, with 95% intervals."
        section.draw(f"The topics' shares along {by}", plots.plot_shares, topics, by)
        yield section
    if is_scale and (len(counts) > _MANY or is_date(values[0])):
        return
    common = [label for label, _ in counts.most_common(_CONTRASTS)]
    pairs = [common] if len(counts) == 2 else [[each, None] for each in common if len(counts) > 2]
    for a, b in pairs:
        yield _contrast(contrast_of(topics, groups_of(topics.texts, by, a, b)))
    yield if_possible(HOLDS, lambda: probe(posterior, by, seed=seed))


def _contrast(found: Contrast) -> Section:
    names = dict(zip("ab", found.names, strict=True))
    data = {"contrasts": found.table.reset_index(), "contrast_words": found.words}
    section = Section(found.title, found, data={k: v.assign(**names) for k, v in data.items()})
    section.draw("The topics whose shares differ most", plots.plot_contrast, found)
    return section


def _a_category(texts: Texts) -> str | None:
    """The first field whose values repeat, unless they are dates in a doubtful order."""
    most = min(_MOST_VALUES, len(texts.texts) / 2)
    for name in texts.field_names:
        labels = set(map(label_of, texts.values(name)))
        if 1 < len(labels) <= most:
            with suppress(InputError):
                date_order(labels, name)
                return name
    return None
