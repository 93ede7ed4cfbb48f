"""What topics, contrasts and outliers share: the given texts as passages, each with a posterior."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ppl_models.analysis.vocabulary import Vocabulary
from ppl_models.analysis.words import without_addresses
from ppl_models.data.corpus import Corpus, as_corpus, listed
from ppl_models.data.document import EMPTY, Document
from ppl_models.data.fields import label_of
from ppl_models.data.lengths import report_skips
from ppl_models.data.pieces import passages_of
from ppl_models.errors import InputError, counted, warn
from ppl_models.protocol import kind_of
from ppl_models.run.codes import Inputs, codes_of, inputs_of, takes_documents
from ppl_models.run.posterior import mended
from ppl_models.run.run import Run


@dataclass(frozen=True, eq=False, repr=False)
class Texts:
    """An empty document has no passage, and a long one has several.

    Attributes:
        documents: One for each input.
        passages: Each one's `owner` among the documents, and its `start` and `end` in that text.
        kept: The passages as the model takes them.
        site: The latent whose posterior has this `mean` and `variance`, [passages, dimensions].
    """

    run: Run
    documents: list[Document]
    passages: pd.DataFrame
    kept: Any
    site: str
    mean: np.ndarray
    variance: np.ndarray
    stop_words: tuple[str, ...] = ()

    @cached_property
    def texts(self) -> list[str]:
        return [each.text for each in self.documents]

    @cached_property
    def rows(self) -> np.ndarray:
        return np.array([each.row for each in self.documents], dtype=int)

    @cached_property
    def owners(self) -> np.ndarray:
        return self.passages.owner.to_numpy()

    @cached_property
    def is_read(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=len(self.documents)) > 0

    @cached_property
    def weights(self) -> csr_array:
        """[documents, passages]: each passage's share of its document's length."""
        lengths = (self.passages.end - self.passages.start).to_numpy(float)
        shares = lengths / np.bincount(self.owners, lengths)[self.owners]
        shape = len(self.documents), len(shares)
        return csr_array((shares, (self.owners, np.arange(len(shares)))), shape)

    def passage(self, at: int) -> str:
        return getattr(self.kept[int(at)], "text", self.kept[int(at)])

    @cached_property
    def originals(self) -> np.ndarray:
        """For each passage, which of `distinct` it is a copy of."""
        return copy_numbers(map(self.passage, range(len(self.passages))))

    @cached_property
    def distinct(self) -> np.ndarray:
        """The places of the passages that are no copy of an earlier one."""
        return np.unique(self.originals, return_index=True)[1]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """That of the distinct passages."""
        return Vocabulary.of([*map(self.passage, self.distinct)], self.stop_words)

    @cached_property
    def field_names(self) -> list[Any]:
        return [*dict.fromkeys(name for each in self.documents for name in each.fields)]

    def values(self, field: str) -> list[Any]:
        """A field's value for each document. It is None if that has none, or has no passage."""
        if field not in self.field_names:
            has = ", ".join(map(str, self.field_names)) or "none"
            raise InputError(f'The documents have no field "{field}" (they have: {has}).')
        pairs = zip(self.documents, self.is_read, strict=True)
        return [_mended(each.fields.get(field)) if is_read else None for each, is_read in pairs]

    def labels(self, field: str) -> np.ndarray:
        """The same as text, with "" for None."""
        return np.array([*map(label_of, self.values(field))], dtype=object)

    def take(self, places: np.ndarray) -> Self:
        """The documents at these places, which ascend."""
        own = np.flatnonzero(np.isin(self.owners, places))
        passages = self.passages.iloc[own].assign(owner=np.searchsorted(places, self.owners[own]))
        return replace(
            self,
            documents=[self.documents[at] for at in places],
            passages=passages.reset_index(drop=True),
            kept=self.kept.take(own.tolist()),
            mean=self.mean[own],
            variance=self.variance[own],
        )

    def require_documents(self, least: int) -> None:
        if self.is_read.sum() < least:
            raise InputError(f"This takes {counted(least, 'document')} or more.")


def read_texts(run: Run, corpus: Any, seed: int, stop_words: tuple[str, ...] = ()) -> Texts:
    model = run.model
    corpus = corpus if isinstance(corpus, Corpus) else listed(corpus, "texts")
    as_documents = takes_documents(model, corpus) or isinstance(next(iter(corpus), ""), Document)
    if not as_documents and not any(isinstance(each, str) for each in corpus):
        raise InputError(f"This takes texts, and this run of {kind_of(model)} is given none.")
    documents = _in_line(as_corpus(corpus), is_given_as_rows=not isinstance(corpus, Corpus))
    cut = [(at, *each) for at, whole in enumerate(documents) for each in passages_of(whole)]
    passages = Corpus._of(passage for _, _, passage in cut)
    # A model with a short context cuts them further.
    _, kept, of_passage = inputs_of(model, passages if as_documents or not cut else passages.texts)
    spans = []
    for at, item in zip(of_passage, kept, strict=True):
        owner, start, passage = cut[at]
        piece = item if isinstance(item, Document) and item.piece else passage
        start += piece.piece.start if piece.piece else 0
        spans.append((owner, start, start + len(piece.text)))
    each_alone = Inputs([*kept], kept, np.arange(len(kept)))
    site, mean, variance = codes_of(model, run.guide, each_alone, seed)
    table = pd.DataFrame(spans, columns=["owner", "start", "end"], dtype=int)
    texts = Texts(run, documents, table, kept, site, mean, variance, stop_words)
    if unread := int((~texts.is_read).sum()):
        warn(
            f"{unread:,} of {counted(len(documents), 'text')} had nothing that the model can "
            "read. Such a text has no topic."
        )
    return texts


def _in_line(corpus: Corpus, is_given_as_rows: bool) -> list[Document]:
    """Whole documents. If they are a whole table, its rows with no text are among them."""
    documents = [*corpus.whole()]
    blanks = {e.row for e in corpus.skipped if is_given_as_rows or e.reason == EMPTY}
    rows = [each.row for each in documents]
    every = sorted([*rows, *(each.row for each in corpus.skipped)])
    if blanks and rows == sorted(rows) and every == [*range(len(every))]:
        documents = sorted(
            [*documents, *(Document("", row=e) for e in blanks)], key=lambda e: e.row
        )
    else:
        blanks.clear()
    if left_out := [each for each in corpus.skipped if each.row not in blanks]:
        report_skips(len(documents), left_out)
    return documents


def copy_numbers(texts: Iterable[str]) -> np.ndarray:
    """Copies share a number. The numbers ascend as each first appears."""
    return pd.factorize(np.array([*map(without_addresses, texts)], dtype=object))[0]


def _mended(value: Any) -> Any:
    return mended(label_of(value) if isinstance(value, list | dict) else value)


def excerpt(text: str, width: int = 160) -> str:
    line = " ".join(text[: 4 * width].split())
    if len(line) <= width:
        return line
    return f"{textwrap.wrap(line, width - 1)[0]}…"
