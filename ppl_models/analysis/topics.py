"""What is a corpus about? A mixture over its passages' z_t, with each component named in words."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.preprocessing import normalize

from ppl_models.analysis.group_shares import shares_along
from ppl_models.analysis.reading import Texts, excerpt, read_texts
from ppl_models.analysis.stability import MOST_TOPICS
from ppl_models.analysis.topic_file import read_topics, write_topics
from ppl_models.analysis.topic_model import TopicModel, fit_topic_model
from ppl_models.data.files import OutputFile, PathLike
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import device_of
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.seeding import seeded

_WORDS, _EXAMPLES, _NAMED_BY = 10, 3, 3
STABLE = 0.6  # the stability below which a topic is called doubtful
NO_TOPIC = -1


@dataclass(frozen=True, repr=False, eq=False)
class Topics(Shown):
    """The topics are numbered from 0. `topics` finds them, and `Topics.load` opens saved ones.

    Attributes:
        table: A row for each topic: its `share` of the documents, its `words`, the rows of its
            most typical documents as `examples`, its `stability` from 0 to 1, and its `name`.
        quotes: For each topic, its most typical passage.
        held_out: If k was chosen, each size's held-out log-likelihood over that of two topics.
        model: What gives a passage its topics.
        run: The run whose latents it takes.
        assigned: The documents, and each passage's probabilities. Loaded topics have none.

    Examples:
        >>> found = ppl.analysis.topics(run, corpus, k=2).rename({0: "pets"})
        >>> found.save("topics.json")
        >>> ppl.analysis.Topics.load("topics.json", run).names[0]
        'pets'
    """

    table: pd.DataFrame
    quotes: list[str]
    held_out: dict[int, float]
    model: TopicModel
    run: Run
    assigned: tuple[Texts, np.ndarray] | None

    title = "What is it about?"

    @property
    def k(self) -> int:
        return len(self.table)

    @property
    def names(self) -> list[str]:
        """Each topic's first words, unless it has been renamed."""
        return self.table["name"].tolist()

    @property
    def texts(self) -> Texts:
        return self._assigned[0]

    @property
    def by_passage(self) -> np.ndarray:
        return self._assigned[1]

    @property
    def _assigned(self) -> tuple[Texts, np.ndarray]:
        if self.assigned is None:
            raise InputError("Saved topics hold no documents. Give them some: topics.on(corpus).")
        return self.assigned

    @cached_property
    def probabilities(self) -> np.ndarray:
        """[documents, k]: the shares of each one's passages, by length. An empty text has NaN."""
        return _by_document(*self._assigned)

    @property
    def labels(self) -> np.ndarray:
        """Each document's largest topic, or -1 for an empty text."""
        return np.where(self.texts.is_read, self.probabilities.argmax(1), NO_TOPIC)

    @property
    def rows(self) -> np.ndarray:
        """Each document's row in its file or table."""
        return self.texts.rows

    @cached_property
    def passages(self) -> pd.DataFrame:
        """Each one's `row`, `start` and `end` in characters, likeliest `topic`, `probability`."""
        spans = self.texts.passages
        return pd.DataFrame(
            {
                "row": self.rows[spans.owner],
                "start": spans.start,
                "end": spans.end,
                "topic": self.by_passage.argmax(1),
                "probability": self.by_passage.max(1),
            }
        )

    def assign(self, texts: Any) -> np.ndarray:
        """The probabilities of these topics for new texts. Nothing is fitted again.

        Args:
            texts: A corpus or strings.

        Returns:
            [texts, k], with exactly one row for each. That of an empty text is NaN.

        Examples:
            >>> ppl.analysis.topics(run, corpus, k=2).assign(["A cat paints.", "A dog."]).shape
            (2, 2)
        """
        read = self._read(texts)
        return _by_document(read, self.model.probabilities(read))

    def on(self, corpus: Any) -> Self:
        """The same topics, with the shares, examples and probabilities of another corpus.

        Args:
            corpus: A corpus or strings.

        Returns:
            Topics with the same numbers, words and names.

        Examples:
            >>> ppl.analysis.topics(run, corpus[:15], k=2).on(corpus[15:]).labels.shape
            (5,)
        """
        texts = self._read(corpus)
        texts.require_documents(1)
        by_passage = self.model.probabilities(texts)
        shares, examples, quotes = _in_a_corpus(texts, by_passage)
        table = self.table.assign(share=shares, examples=pd.Series(examples))
        return replace(self, table=table, quotes=quotes, assigned=(texts, by_passage))

    def _read(self, corpus: Any) -> Texts:
        self.model.require_run(self.run)  # it may have trained since
        return read_texts(self.run, corpus, self.model.seed, self.model.stop_words)

    def rename(self, names: Mapping[int, str]) -> Self:
        """Give topics names of your own, for every table, plot and report.

        Args:
            names: By the topics' numbers.

        Returns:
            The topics with those names. These stay as they are.

        Examples:
            >>> ppl.analysis.topics(run, corpus, k=2).rename({1: "delays"}).names[1]
            'delays'
        """
        if not isinstance(names, Mapping):
            raise InputError('The names are a dict by the topics\' numbers, as {0: "delays"}.')
        for topic, name in names.items():
            self._require_topic(topic)
            if not isinstance(name, str) or not name.strip():
                raise InputError(f"The name of topic {topic} must be text, not {name!r}.")
        renamed = [names.get(at, name) for at, name in enumerate(self.names)]
        return replace(self, table=self.table.assign(name=renamed))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a small JSON file, with no code and no document in it.

        Args:
            path: The file.
            overwrite: Whether to replace an existing one.

        Examples:
            >>> ppl.analysis.topics(run, corpus, k=2).save("kept.json")
        """
        read = () if self.assigned is None else {e.origin.path for e in self.texts.documents}
        file = OutputFile(path, overwrite, [*self.run.files, *filter(None, read)])
        write_topics(file, self.model, self.table, self.held_out)

    @classmethod
    def load(cls, path: PathLike, run: Run) -> Self:
        """Open saved topics. They hold no documents until `on` gives them some.

        Args:
            path: A file that `save` wrote, or a folder that the command `topics` wrote.
            run: The run that they were found with. Any other is refused.

        Returns:
            The topics.

        Examples:
            >>> ppl.analysis.topics(run, corpus, k=2).save("found.json")
            >>> ppl.analysis.Topics.load("found.json", run).k
            2
        """
        model, table, held_out = read_topics(path)
        model.require_run(run)
        return cls(table, [""] * len(table), held_out, model, run, None)

    def generate(
        self, topic: int, n: int = 1, *, seed: int | None = None, **options: Any
    ) -> list[str]:
        """Generate texts with a z_t from one topic.

        Args:
            topic: Its number.
            n: How many texts.
            seed: Of every random draw.
            options: Any others of `Run.decode`.

        Returns:
            The texts.

        Examples:
            >>> len(ppl.analysis.topics(run, corpus, k=2).generate(0, max_length=4))
            1
        """
        self._require_topic(topic)
        if n < 1:
            raise InputError(f"n is 1 or more, not {n}.")
        self.model.require_run(self.run)
        with seeded(seed, device_of(self.run.model)):
            return self.run.decode(self.model.component(topic).sample([n]).float(), **options)

    def shares(
        self, along: str, *, bins: int = 8, corpus: Any = None, cluster: str | None = None
    ) -> pd.DataFrame:
        """Each topic's share in ranges of a field that holds numbers or dates.

        Args:
            along: The field. Documents that lack a value are left out.
            bins: How many ranges, each with about as many documents.
            corpus: The documents, if not those that the topics have.
            cluster: As for `contrast`.

        Returns:
            A row for each range and `topic`, with the range's mean value `at`, its number of
            `documents`, and the `share` with its 95% interval from `low` to `high`.

        Examples:
            >>> import pandas as pd
            >>> dated = ppl.Corpus.from_pandas(pd.DataFrame({"text": corpus.texts, "n": range(20)}))
            >>> len(ppl.analysis.topics(run, dated, k=2).shares("n", bins=3))
            6
        """
        own = self if corpus is None else self.on(corpus)
        return shares_along(own.texts, own.by_passage, along, bins, cluster)

    def _require_topic(self, topic: object) -> None:
        if topic not in range(self.k):
            raise InputError(f"The topics are numbered from 0 to {self.k - 1}, not {topic!r}.")

    @property
    def verdict(self) -> str:
        largest = self.table.share.nlargest(3)
        named = "; ".join(f"{self.names[at]} ({share:.0%})" for at, share in largest.items())
        subject = "The documents"
        if self.assigned is not None:
            subject = f"The {counted(int(self.texts.is_read.sum()), 'document')}"
        parts = [f"{subject} fall into {counted(self.k, 'topic')}. The largest are: {named}."]
        if self.held_out and self.k == MOST_TOPICS:
            parts.append("That is the most that are ever chosen, so there may be more.")
        if doubtful := int((self.table.stability < STABLE).sum()):
            parts.append(f"Of the {self.k}, {doubtful} may not come back in another fit.")
        return " ".join(parts)

    def tables(self) -> dict[str, pd.DataFrame]:
        table = self.table
        pairs = zip(table.examples, self.quotes, strict=True)
        typical = [f"Row {rows[0]}. {excerpt(text)}" if text else "" for rows, text in pairs]
        shown = {
            "topic": table.index,
            "share": table.share.map("{:.1%}".format),
            "words": self._descriptions(),
            "stability": table.stability,
            "a typical document": typical,
        }
        return {"Topics": pd.DataFrame(shown)}

    def __repr__(self) -> str:
        rows = enumerate(zip(self.table.share, self._descriptions(), strict=True))
        lines = (f"{at:>3} {share:6.1%}  {excerpt(words, 88)}" for at, (share, words) in rows)
        return "\n".join([self.title, *lines])

    def _descriptions(self) -> list[str]:
        """Each topic's words, after any name that it has been given."""
        return [
            ", ".join(words) if name == _name_of(words) else f"{name}: {', '.join(words)}"
            for name, words in zip(self.names, self.table.words, strict=True)
        ]


def topics(
    run: Run, corpus: Any, k: int | None = None, *, stop_words: Iterable[str] = (), seed: int = 0
) -> Topics:
    """Find the topics of a corpus in a trained run's z_t. No decoder runs, and nothing trains.

    A long document is read as passages, and so is a mixture of topics. Copies count once.

    Args:
        run: Of any model of text with a latent for each document. If its prior is a mixture, the
            topics are that mixture's components, unless `k` is another number.
        corpus: A corpus or strings.
        k: How many topics. If it is not given, it is as many as recur in refits, up to 50.
        stop_words: Words that are not to name a topic. Function words never do.
        seed: Of every random draw.

    Returns:
        `Topics`, with a `table` of them, each document's `probabilities`, and its `passages`.

    Examples:
        >>> found = ppl.analysis.topics(run, corpus, k=2)
        >>> list(found.table), found.probabilities.shape
        (['share', 'words', 'examples', 'stability', 'name'], (20, 2))
    """
    words = None if isinstance(stop_words, str) else tuple(() if stop_words is None else stop_words)
    if words is None or not all(isinstance(each, str) for each in words):
        raise InputError('stop_words is a list of words, such as ["united"].')
    return topics_of(read_texts(run, corpus, seed, tuple(map(str, words))), k, seed)


def topics_of(texts: Texts, k: int | None, seed: int) -> Topics:
    if len(texts.passages) < 2:
        raise InputError("This takes 2 documents or more.")
    model, by_passage, stability, held_out = fit_topic_model(texts, k, seed)
    shares, examples, quotes = _in_a_corpus(texts, by_passage)
    words = [texts.vocabulary.marking(each, _WORDS) for each in by_passage[texts.distinct].T]
    columns = {"share": shares, "words": words, "examples": examples, "stability": stability}
    table = pd.DataFrame(columns | {"name": [*map(_name_of, words)]}).rename_axis("topic")
    return Topics(table, quotes, held_out, model, texts.run, (texts, by_passage))


def given_or_found(run: Run, corpus: Any, topics: Topics | int | None, seed: int) -> Topics:
    """Existing topics on this corpus, or else so many new ones."""
    if not isinstance(topics, Topics):
        return topics_of(read_texts(run, corpus, seed), topics, seed)
    return replace(topics, run=run).on(corpus)


def _name_of(words: list[str]) -> str:
    return ", ".join(words[:_NAMED_BY]) or "(no words)"


def _by_document(texts: Texts, by_passage: np.ndarray) -> np.ndarray:
    return np.where(texts.is_read[:, None], texts.weights @ by_passage, np.nan)


def _in_a_corpus(
    texts: Texts, by_passage: np.ndarray
) -> tuple[np.ndarray, list[list[int]], list[str]]:
    """Each topic's share, the rows of its most typical passages, and the text of the first.

    A typical one points where the whole topic does, and is in a document that has much of it.
    """
    places, examples, quotes = texts.distinct, [], []
    directions = normalize(texts.mean[places] - texts.mean[places].mean(0))
    labels, by_document = by_passage[places].argmax(1), _by_document(texts, by_passage)
    for topic, weights in enumerate(by_passage[places].T):
        heading = weights @ directions / max(weights.sum(), 1e-9)
        in_its_document = by_document[texts.owners[places], topic]
        scores = weights * (1 + directions @ heading) * (1 + in_its_document)
        order = np.argsort(-scores, kind="stable")
        best = places[order[labels[order] == topic]]
        examples.append(texts.rows[pd.unique(texts.owners[best])[:_EXAMPLES]].tolist())
        quotes.append(texts.passage(best[0]) if len(best) else "")
    return np.nanmean(by_document, 0), examples, quotes
