"""The report's first part: what the corpus holds, in words that take no knowledge of the model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from ppl_models.analysis.contrast import Contrast, contrast_of, groups_of
from ppl_models.analysis.corpus_map import MOST_POINTS, corpus_map
from ppl_models.analysis.group_shares import units_of
from ppl_models.analysis.outliers import ODD, Outliers, outliers_of
from ppl_models.analysis.reading import Texts, copy_numbers, excerpt
from ppl_models.analysis.sections import Section, if_possible, of_a_sample
from ppl_models.analysis.topic_plots import plot_contrast, plot_shares
from ppl_models.analysis.topics import STABLE, Topics
from ppl_models.data.fields import date_order, is_date, is_number_or_date
from ppl_models.errors import InputError, counted
from ppl_models.run.config import TopicsConfig
from ppl_models.seeding import sample_places

TITLE = "What the corpus holds"
_MOST_VALUES = 200  # of a field that is contrasted unasked
_MANY = 12  # groups that are contrasted. More numbers than this are a scale, and not groups
_SEARCHED = 4000  # passages, among which outliers are sought


def about_the_corpus(texts: Texts) -> str:
    read = [text for text, is_read in zip(texts.texts, texts.is_read, strict=True) if is_read]
    typical = int(np.median([*map(len, read)]))
    parts = [f"It has {counted(len(read), 'document')}, typically of {typical:,} characters."]
    if copies := len(read) - 1 - int(copy_numbers(read).max()):
        parts.append(f"{copies:,} of them repeat another.")
    if empty := len(texts.texts) - len(read):
        parts.append(f"Another {counted(empty, 'row')} had no text.")
    if len(texts.passages) > len(read):
        parts.append(
            f"They were read as {len(texts.passages):,} passages, so a long one can have several "
            "topics."
        )
    return " ".join(parts)


def corpus_sections(topics: Topics, options: TopicsConfig) -> Iterator[Section]:
    texts, by = topics.texts, field_to_contrast(topics.texts, options)
    yield Section(
        topics.title,
        topics,
        "A topic is a group of texts that use like words. Its stability, from 0 to 1, says how "
        f"nearly it came back when we looked again. Below {STABLE}, do not rely on it.",
        data={"topics": topics.table.reset_index()},
    )
    noun = "passages" if len(texts.passages) > texts.is_read.sum() else "documents"
    yield Section(
        f"A map of the {noun}",
        note="Point at a dot, or tap it, to read its text. Near dots have like subjects, but the "
        "distances between groups mean little."
        + of_a_sample(MOST_POINTS, len(texts.passages), noun),
        map=corpus_map(topics, options.seed),
    )
    if by is not None:
        yield from _by_a_field(topics, by, options.cluster)
    yield _outliers(texts, options.seed)


def field_to_contrast(texts: Texts, options: TopicsConfig) -> str | None:
    """Unless one is named, the first whose values repeat and are no dates in a doubtful order."""
    units_of(texts, options.cluster)
    if options.by is not None:
        texts.values(options.by)
        return options.by
    most = min(_MOST_VALUES, len(texts.texts) / 2)
    for name in texts.field_names:
        labels = {*texts.labels(name)} - {""}
        if 1 < len(labels) <= most and name != options.cluster:
            with suppress(InputError):
                date_order(labels, name)
                return name
    return None


def _by_a_field(topics: Topics, by: str, cluster: str | None) -> Iterator[Section]:
    counts = Counter(filter(None, topics.texts.labels(by)))
    units = "each document" if cluster is None else f"each {cluster}"
    intervals = f"The 95% intervals take {units} as independent of the others."
    if len(counts) > 2 and all(map(is_number_or_date, counts)):
        section = Section(f"Along {by}", data={"shares": topics.shares(by, cluster=cluster)})
        section.note = f"The topics whose shares move most. {intervals}"
        plot = partial(plot_shares, cluster=cluster)
        section.draw(f"The topics' shares along {by}", plot, topics, by)
        yield section
        if len(counts) > _MANY or any(map(is_date, counts)):
            return
    common = [label for label, _ in counts.most_common()]
    note = f'"{by}" has {counted(len(common), "value")}. '
    if len(common) < 2:
        yield Section(f"By {by}", note=f"{note}So there is nothing to compare.")
        return
    if len(common) > _MANY:
        left_out = excerpt(", ".join(common[_MANY:]), 400)
        note += f"The {_MANY} commonest are compared below, and these are not: {left_out} "
    yield Section(f"By {by}", note=note + intervals)
    for a, b in [common] if len(common) == 2 else [[each, None] for each in common[:_MANY]]:
        yield _contrast(contrast_of(topics, groups_of(topics.texts, by, a, b), cluster))


def _contrast(found: Contrast) -> Section:
    names = dict(zip("ab", found.names, strict=True))
    data = {"contrasts": found.table.reset_index(), "contrast_words": found.words}
    section = Section(found.title, found, data={k: v.assign(**names) for k, v in data.items()})
    section.draw("The topics whose shares differ most", plot_contrast, found)
    return section


def _outliers(texts: Texts, seed: int) -> Section:
    read = np.flatnonzero(texts.is_read)
    most = max(2, len(read) * _SEARCHED // len(texts.passages))
    some = texts.take(read[sample_places(len(read), most, seed)])
    section = if_possible(Outliers.title, lambda: outliers_of(some, None, seed))
    if isinstance(section.result, Outliers):
        section.data = {"outliers": section.result.table.drop(columns="text")}
        section.note = (
            f"A typical document scores about 0, and from {ODD:g} one stands out."
            + of_a_sample(most, len(read))
        )
    return section
