"""What is a corpus about? A mixture over z_t, with each component named by its documents' words."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.distributions import MixtureSameFamily, MultivariateNormal

from ppl_models.analysis.mixture import Readings, choose_k, fit_mixture
from ppl_models.analysis.reading import Texts, excerpt, read_texts
from ppl_models.analysis.words import Vocabulary
from ppl_models.data.fields import is_date, label_of, numbers_of
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import device_of
from ppl_models.run.clusters import clusters_by_piece, mixture_prior
from ppl_models.run.documents import lengths_of
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.seeding import seeded

_WORDS, _EXAMPLES, _NAMED_BY = 10, 3, 3
Z_95 = 1.959964  # standard errors to each end of a 95% interval


@dataclass(frozen=True, repr=False)
class Topics(Shown):
    """The topics are numbered from 0.

    Attributes:
        table: A row for each topic: its `share` of the documents, its `words`, and the rows of its
            most typical documents, as `examples`.
        probabilities: [documents, k], with a row for each document that was given.
        quotes: For each topic, the text of its most typical document. Of a long one it is the
            piece that is most typical.
        held_out: If k was chosen, each size's held-out log-likelihood over that of two topics.
    """

    table: pd.DataFrame
    probabilities: np.ndarray
    quotes: list[str]
    held_out: dict[int, float]
    texts: Texts = field(compare=False)
    vocabulary: Vocabulary = field(compare=False)
    components: Callable[[int], Any] = field(compare=False)  # a topic's distribution of z_t

    title = "What is it about?"

    @property
    def k(self) -> int:
        return len(self.table)

    @property
    def names(self) -> list[str]:
        """Each topic's first words."""
        return [", ".join(words[:_NAMED_BY]) for words in self.table.words]

    @property
    def verdict(self) -> str:
        largest = self.table.share.nlargest(3)
        named = "; ".join(f"{self.names[at]} ({share:.0%})" for at, share in largest.items())
        documents = counted(len(self.probabilities), "document")
        return f"The {documents} fall into {counted(self.k, 'topic')}. The largest are: {named}."

    def tables(self) -> dict[str, pd.DataFrame]:
        pairs = zip(self.table.examples, self.quotes, strict=True)
        typical = [f"Row {rows[0]}. {excerpt(text)}" if rows else "" for rows, text in pairs]
        shown = {
            "topic": self.table.index,
            "share": self.table.share.map("{:.1%}".format),
            "words": self.table.words.map(", ".join),
            "a typical document": typical,
        }
        return {"Topics": pd.DataFrame(shown)}

    def __repr__(self) -> str:
        rows = self.table.itertuples()
        lines = (f"{e.Index:>3} {e.share:6.1%}  {excerpt(', '.join(e.words), 88)}" for e in rows)
        return "\n".join([self.title, *lines])

    def generate(
        self, topic: int, n: int = 1, *, seed: int | None = None, **options: Any
    ) -> list[str]:
        """Generate texts with a z_t from one topic.

        Args:
            topic: Its number.
            n: How many texts.
            seed: Of every random draw.
            options: Any others of `Run.decode`.
        """
        if topic not in range(self.k) or n < 1:
            raise InputError(f"The topic is from 0 to {self.k - 1}, and n is 1 or more.")
        run = self.texts.run
        with seeded(seed, device_of(run.model)):
            return run.decode(self.components(topic).sample([n]).float(), **options)

    def shares(self, along: str, *, bins: int = 8) -> pd.DataFrame:
        """Each topic's share in ranges of a field that holds numbers or dates.

        Args:
            along: The field. Documents that lack a value are left out.
            bins: How many ranges, each with about as many documents.

        Returns:
            A row for each range and `topic`, with the range's mean value `at`, its number of
            `documents`, and the `share` with its 95% interval from `low` to `high`.
        """
        values = self.texts.values(along)
        numbers = pd.Series(numbers_of(values, along))
        for at in np.flatnonzero(numbers.isna() & np.array([label_of(e) != "" for e in values]))[
            :1
        ]:
            raise InputError(
                f'"{along}" has the value "{label_of(values[at])}", which is no number and no date '
                "such as 2024-12-31. To compare its values, use contrast."
            )
        if numbers.nunique() < 2 or bins < 2:
            raise InputError(f'This takes 2 bins or more, and 2 values or more in "{along}".')
        # Equal values share a rank, and so a range.
        ranges = numbers if numbers.nunique() <= bins else np.ceil(numbers.rank(pct=True) * bins)
        rows = []
        for _, own in numbers.groupby(ranges):
            share, size = self.probabilities[own.index].mean(0), len(own)
            middle, variance = adjusted(share, size, added=Z_95**2 / 2)
            half = Z_95 * np.sqrt(variance)
            ends = {"low": middle - half, "high": middle + half}
            about = {"at": own.mean(), "documents": size, "topic": range(self.k), "share": share}
            rows.append(pd.DataFrame(about | {name: e.clip(0, 1) for name, e in ends.items()}))
        table = pd.concat(rows, ignore_index=True)
        if any(map(is_date, values)):
            table["at"] = pd.to_datetime(table["at"].round(), unit="s")
        return table


def adjusted(share: Any, size: int, added: float) -> tuple[Any, Any]:
    """A share and its variance, with this many successes and failures added (Agresti and Coull).

    The variance is the binomial one. It is the sum of that between documents' probabilities and of
    what each document's probability leaves open, so it covers both the sample and the posterior.
    """
    middle = (share * size + added) / (size + 2 * added)
    return middle, middle * (1 - middle) / (size + 2 * added)


def topics(run: Run, corpus: Any, k: int | None = None, *, seed: int = 0) -> Topics:
    """Find the topics of a corpus in a trained run's z_t. No decoder runs, and nothing trains.

    Args:
        run: Of any model of text with a latent for each document. If its prior is a mixture, the
            topics are that mixture's components, unless `k` is another number.
        corpus: A corpus or strings.
        k: How many topics. If it is not given, held-out likelihood chooses from 2 to 50.
        seed: Of every random draw.

    Returns:
        A `table` of the topics, and each document's `probabilities`. Its `generate(topic, n)` gives
        texts from a topic, and `shares(along)` their shares along a date or a number.

    Examples:
        >>> found = ppl.analysis.topics(run, corpus, k=2)
        >>> list(found.table), found.probabilities.shape
        (['share', 'words', 'examples'], (20, 2))
    """
    return topics_of(read_texts(run, corpus, seed), k, seed)


def topics_of(texts: Texts, k: int | None, seed: int) -> Topics:
    codes, held_out = texts.codes, dict[int, float]()
    readings, size = Readings.of(codes.mean, codes.variance), int(codes.is_read.sum())
    if k is not None and not (isinstance(k, int | np.integer) and 1 <= k <= size):
        raise InputError(f"k is a whole number from 1 to that of the documents, {size:,}, not {k}.")
    prior = mixture_prior(texts.run.model, texts.inputs.kept, codes.site)
    if prior is not None and k in (None, prior.mixture_distribution.probs.shape[-1]):
        probabilities, components = _of_the_prior(texts, prior, seed)
    else:
        read = readings.take(codes.is_read)
        if k is None:
            k, held_out = choose_k(read, seed)
        mixture = fit_mixture(read, k, seed)
        probabilities = np.where(
            codes.is_read[:, None], mixture.probabilities(readings), mixture.shares
        )
        order = np.argsort(-probabilities.mean(0), kind="stable")
        probabilities, unit = probabilities[:, order], readings.unit
        means = torch.from_numpy(readings.centre + unit * mixture.means[order])
        covariance = (mixture.covariance + 1e-6 * np.eye(len(unit))) * np.outer(unit, unit)

        def components(topic: int) -> Any:
            return MultivariateNormal(means[topic], torch.from_numpy(covariance))

    vocabulary = Vocabulary.of(texts.texts)
    typical = [_typical(texts, probabilities, at) for at in range(probabilities.shape[1])]
    table = pd.DataFrame(
        {
            "share": probabilities.mean(0),
            "words": [vocabulary.marking(each, _WORDS) for each in probabilities.T],
            "examples": [rows for rows, _ in typical],
        }
    ).rename_axis("topic")
    quotes = [quote for _, quote in typical]
    return Topics(table, probabilities, quotes, held_out, texts, vocabulary, components)


def _of_the_prior(texts: Texts, prior: MixtureSameFamily, seed: int) -> tuple[np.ndarray, Any]:
    inputs, shares = texts.inputs, prior.mixture_distribution.probs.flatten().cpu().numpy()
    total = np.tile(shares.astype(float), (len(inputs.documents), 1))
    model, guide = texts.run.model, texts.run.guide
    by_piece = clusters_by_piece(model, guide, inputs.kept, seed).numpy()
    total[texts.codes.is_read] = inputs.sources.mean(by_piece, lengths_of(model, inputs.kept))
    each = prior.component_distribution
    loc, scale = (part.reshape(len(shares), -1) for part in (each.mean, each.stddev))

    def components(topic: int) -> Any:
        return torch.distributions.Normal(loc[topic], scale[topic])

    return total / total.sum(1, keepdims=True), components


def _typical(texts: Texts, probabilities: np.ndarray, topic: int) -> tuple[list[int], str]:
    """The rows of its own documents that point most nearly where the whole topic does, and the
    text of that piece of the first which does so."""
    directions, weights = texts.directions, probabilities[:, topic]
    heading = weights @ directions / max(weights.sum(), 1e-9)
    scores = weights * (1 + directions @ heading)
    is_own = (probabilities.argmax(1) == topic) & texts.codes.is_read & texts.is_first_copy
    own = np.flatnonzero(is_own)
    best = own[np.argsort(-scores[own], kind="stable")[:_EXAMPLES]]
    if not len(best):
        return [], ""
    pieces = np.flatnonzero(texts.inputs.owners == best[0])
    quoted = texts.inputs.kept[int(pieces[(texts.piece_directions[pieces] @ heading).argmax()])]
    return texts.rows[best].tolist(), getattr(quoted, "text", quoted)
