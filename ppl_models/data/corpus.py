"""A corpus: documents in their source's order, and an account of those left out."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np
import pandas as pd

from ppl_models.data.config import ReadConfig
from ppl_models.data.document import Document, Origin, Skip
from ppl_models.data.files import PathLike
from ppl_models.data.formats import read_records
from ppl_models.data.headers import find_column
from ppl_models.data.joining import WHOLE, Sources
from ppl_models.data.prepared import StoredDocuments, is_prepared, read_prepared
from ppl_models.data.records import to_documents
from ppl_models.data.sources import Record
from ppl_models.errors import InputError, counted
from ppl_models.seeding import sample_places


class Corpus(Sequence[Document]):
    """A sequence of documents, each with `text`, `title`, `fields` and `row`.

    `Corpus.read` reads one from a file. An empty or missing text is left out and listed in
    `skipped`. After `model.keep` or `prepare`, a long document is there as several pieces. Each
    knows its source, so splits and results still treat them as one document.

    Args:
        texts: Strings, lists of sentences, or documents of other corpora, which keep their titles,
            fields and rows. Or a `datasets.Dataset` with a column "text".
        titles: One for each text.

    Examples:
        >>> ppl.Corpus(["A first text.", "", "A second one."])
        <Corpus of 2 documents, 1 skipped>
    """

    documents: Sequence[Document]
    skipped: list[Skip]

    def __init__(
        self, texts: Iterable[str] | Iterable[Document], titles: Iterable[str] | None = None
    ) -> None:
        if titles is None and _is_dataset(texts):
            vars(self).update(vars(self.from_dataset(texts)))
            return
        items = listed(texts, "texts")
        if titles is None and items and all(isinstance(item, Document) for item in items):
            self.documents, self.skipped = items, []
            return
        # A pandas column knows its name, which the command then reads a run's data by.
        names = {"text_field": getattr(texts, "name", 0), "title_field": getattr(titles, "name", 0)}
        origin = Origin(columns={key: name for key, name in names.items() if isinstance(name, str)})
        cells = [{"text": text} for text in items]
        if titles is not None:
            titles = listed(titles, "titles")
            if len(titles) != len(cells):
                raise InputError(f"There are {len(cells)} texts, but {len(titles)} titles.")
            for record, title in zip(cells, titles, strict=True):
                record["title"] = title
        records = (Record(f"Item {row}", record) for row, record in enumerate(cells))
        title_field = None if titles is None else "title"
        self.documents, self.skipped = _apart(to_documents(records, "text", title_field, origin))

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        text_field: str | int = "text",
        *,
        title_field: str | int | None = None,
        no_header: bool = False,
        whole_lines: bool = False,
        encoding: str | None = None,
        separator: str | None = None,
        no_quotes: bool = False,
        sheet: str | None = None,
        part: Literal["train", "valid", "test", "all"] | None = None,
    ) -> Self:
        """Read a file, a folder of text files or a prepared corpus, which stays on disk.

        Args:
            path: docs/how-to/data.md lists the formats.
            text_field: The column that holds the text, or a list of its sentences.
            title_field: The column that holds the title.
            no_header: A table's first row is data, and its columns are numbered from 1.
            whole_lines: Each line of a .txt file is one text, even if it looks like a table's row.
            encoding: Of a text file that is not Unicode, such as "cp1252".
            separator: Between a table's cells, if its header does not show it.
            no_quotes: Quote marks in a table are ordinary text.
            sheet: Of a workbook in which several have the text's column.
            part: Of a corpus that was prepared with --split.

        Returns:
            The documents, with the other columns as their `fields`.

        Examples:
            >>> ppl.Corpus.read("reviews.csv", text_field="body")[0].fields["stars"]
            '4'
        """
        reading = ReadConfig.of(
            text_field=text_field,
            title_field=title_field,
            no_header=no_header,
            whole_lines=whole_lines,
            encoding=encoding,
            separator=separator,
            no_quotes=no_quotes,
            sheet=sheet,
            part=part,
        )
        path = Path(path).expanduser()
        if is_prepared(path):
            return cls._of(*read_prepared(path, reading))
        return cls._of(*_apart(stream(path, reading)))

    @classmethod
    def from_pandas(
        cls, frame: Any, text_field: Any = "text", *, title_field: Any | None = None
    ) -> Self:
        """Take the documents from a DataFrame. Each one's `row` is its position there, from 0.

        Args:
            frame: A pandas DataFrame. Its index is not kept.
            text_field: The column that holds the text, or a list of its sentences.
            title_field: The column that holds the title.

        Returns:
            The documents, with the other columns as their `fields`. A row with no text is left
            out, and listed in `skipped`.

        Examples:
            >>> import pandas as pd
            >>> frame = pd.DataFrame({"body": ["A first text.", "A second one."], "stars": [4, 2]})
            >>> ppl.Corpus.from_pandas(frame, text_field="body")[1].fields
            {'stars': 2}
        """
        if not isinstance(frame, pd.DataFrame):
            raise InputError(
                f"from_pandas takes a DataFrame, not a {type(frame).__name__}. Give one column of "
                "texts to Corpus itself."
            )
        names = [*map(str, frame.columns)]
        for twice in (name for name, count in Counter(names).items() if count > 1):
            raise InputError(f'The DataFrame has several columns named "{twice}".')
        wanted = {"text_field": str(text_field), "title_field": None}
        wanted |= {} if title_field is None else {"title_field": str(title_field)}
        for keyword, name in wanted.items():
            if name is not None and find_column(name, dict.fromkeys(names)) is None:
                raise InputError(
                    f'The table has no column "{name}" (it has: {", ".join(names)[:300]}). '
                    f"Pass one of those as {keyword}."
                )
        rows = frame.set_axis(names, axis=1).to_dict("records")
        records = (Record(f"Row {row}", cells) for row, cells in enumerate(rows))
        origin = Origin(columns={key: name for key, name in wanted.items() if name})
        return cls._of(
            *_apart(to_documents(records, str(text_field), wanted["title_field"], origin))
        )

    @classmethod
    def from_dataset(
        cls, dataset: Any, text_field: str = "text", *, title_field: str | None = None
    ) -> Self:
        """Take the documents from a `datasets.Dataset`, into memory.

        Args:
            dataset: One split. A column of the type `ClassLabel` gives its labels' names.
            text_field, title_field: As for `from_pandas`.

        Returns:
            The documents, with the other columns as their `fields`.

        Examples:
            >>> import datasets
            >>> dataset = datasets.Dataset.from_dict({"body": ["A first text."], "stars": [4]})
            >>> ppl.Corpus.from_dataset(dataset, text_field="body")[0].fields
            {'stars': 4}
        """
        _refuse_splits(dataset)
        if not _is_dataset(dataset):
            raise InputError(
                f"from_dataset takes a datasets.Dataset, not a {type(dataset).__name__}. Choose a "
                'split, such as data["train"], and load it without streaming.'
            )
        columns = dataset.to_dict()
        for name, feature in dataset.features.items():
            if hasattr(feature, "int2str"):  # a label of -1 is one that is missing
                columns[name] = [
                    None if i is None or i < 0 else feature.int2str(i) for i in columns[name]
                ]
        frame = pd.DataFrame(columns, dtype=object)
        return cls.from_pandas(frame, text_field, title_field=title_field)

    @classmethod
    def _of(cls, documents: Iterable[Document], skipped: Iterable[Skip] = ()) -> Self:
        corpus = cls.__new__(cls)
        corpus.documents = documents if isinstance(documents, StoredDocuments) else list(documents)
        corpus.skipped = sorted(skipped)
        return corpus

    def take(self, places: Any, skipped: Iterable[Skip] = ()) -> Self:
        if isinstance(self.documents, StoredDocuments):
            return self._of(self.documents[np.asarray(places, dtype=int)], skipped)
        return self._of([self.documents[at] for at in places], skipped)

    def split(self, *shares: float) -> tuple[Self, ...]:
        """Parts of about these relative sizes.

        A hash of its text places each document, so duplicates stay together, and a document
        stays in its part when others are added. A piece goes where its whole document would.

        Args:
            shares: Two or more numbers, such as 90, 5, 5.

        Returns:
            A corpus for each share.

        Examples:
            >>> train, test = corpus.split(0.9, 0.1)
        """
        return tuple(map(self.take, split_places(self.source_digests, shares)))

    def head(self, n: int) -> Self:
        """The first `n` documents, each with all its pieces, and what was skipped on the way."""
        places = np.flatnonzero(self.sources.numbers < n)
        end = self.rows[places].max() if 0 < len(places) < len(self) else math.inf
        return self.take(places, (skip for skip in self.skipped if skip.row <= end))

    def sample(self, n: int, seed: int) -> Self:
        """Some documents at random, each with all its pieces, in their order.

        Args:
            n: The most documents.
            seed: Of the choice.
        """
        sources = self.sources
        chosen = sample_places(sources.count, n, seed)
        return self.take(np.flatnonzero(np.isin(sources.numbers, chosen)), self.skipped)

    def whole(self) -> Self:
        """The same documents, with the pieces of each long one joined again.

        Returns:
            A corpus in memory. Its documents line up with the rows of `embed` and `per_document`.

        Examples:
            >>> long = " ".join(corpus.texts)
            >>> model.keep([long], max_tokens=50, split_long=True).whole().texts == [long]
            True
        """
        return self._of(self.sources.documents(self), self.skipped)

    @property
    def sources(self) -> Sources:
        return Sources.of(self.rows, *self._cuts)

    @property
    def source_count(self) -> int:
        """The number of documents, where all the pieces of a split one count as one."""
        return self.sources.count

    @property
    def origin(self) -> Origin:
        """That of the first document."""
        return self.documents[0].origin if self.documents else Origin()

    @property
    def files(self) -> set[Path]:
        """All that the documents were read from."""
        some = self.documents[:1] if isinstance(self.documents, StoredDocuments) else self.documents
        return {each.origin.path for each in some if each.origin.path is not None}

    @property
    def texts(self) -> list[str]:
        return [document.text for document in self.documents]

    @property
    def has_titles(self) -> bool:
        # In a file, all have one or none has.
        some = self.documents[:1] if isinstance(self.documents, StoredDocuments) else self.documents
        return any(document.title is not None for document in some)

    @property
    def skipped_reasons(self) -> dict[str, int]:
        return dict(Counter(skip.reason for skip in self.skipped))

    @property
    def fingerprint(self) -> str:
        """SHA-256 of the texts and titles, in order."""
        fingerprint = Fingerprint()
        for document in self.documents:
            fingerprint.add(document)
        return str(fingerprint)

    @property
    def digests(self) -> np.ndarray:
        if isinstance(self.documents, StoredDocuments):
            return self.documents.digests
        return np.array([document.digest for document in self.documents], dtype=np.int64)

    @property
    def rows(self) -> np.ndarray:
        if isinstance(self.documents, StoredDocuments):
            return self.documents.rows
        return np.array([document.row for document in self.documents], dtype=np.int64)

    @property
    def source_digests(self) -> np.ndarray:
        """For each document or piece, the digest of its whole text."""
        cut_from, _ = self._cuts
        return np.where(cut_from == WHOLE, self.digests, cut_from)

    @property
    def _cuts(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.documents, StoredDocuments):
            return self.documents.cuts
        cuts = [each.piece[:2] if each.piece else (WHOLE, 0) for each in self.documents]
        cut_from, starts = np.array(cuts, dtype=np.int64).reshape(-1, 2).T
        return cut_from, starts

    def __iter__(self) -> Iterator[Document]:
        return iter(self.documents)

    def __len__(self) -> int:
        return len(self.documents)

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Document | Self:
        if isinstance(index, slice):
            return self._of(self.documents[index])
        return self.documents[index]

    def __repr__(self) -> str:
        return f"<Corpus of {counted_documents(self)}, {len(self.skipped):,} skipped>"


class Fingerprint:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, item: Document | Skip) -> Document | Skip:
        if isinstance(item, Document):
            breaks = [] if item.breaks is None else [item.breaks]
            self._hash.update(json.dumps([item.text, item.title, *breaks]).encode())
        return item

    def __str__(self) -> str:
        return self._hash.hexdigest()


def sources_of(kept: Sized) -> Sources:
    """Of any data that a model keeps. Only a corpus can hold pieces."""
    return kept.sources if isinstance(kept, Corpus) else Sources.unsplit(len(kept))


def counted_documents(kept: Sized) -> str:
    sources = sources_of(kept)
    documents = counted(sources.count, "document")
    return f"{documents} in {len(kept):,} pieces" if sources.has_pieces else documents


def stream(path: Path, reading: ReadConfig) -> Iterator[Document | Skip]:
    """What `Corpus.read` would hold, one at a time."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if is_prepared(path):
        return chain(*read_prepared(path, reading))
    if reading.part not in (None, "all"):
        raise InputError(f"{path} has no parts. `prepare --split` makes a corpus that has.")
    columns = reading.model_dump(include={"text_field", "title_field", "no_header"})
    origin = Origin(path.absolute(), columns)
    records = read_records(path, reading)
    return to_documents(records, reading.text_field, reading.title_field, origin)


def split_places(digests: Any, shares: Sequence[float]) -> list[np.ndarray]:
    if len(shares) < 2 or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise InputError(f"A split is two or more shares of 0 or more, not {tuple(shares)}.")
    edges = [total / sum(shares) * 2**63 for total in accumulate(shares[:-1])]
    labels = np.searchsorted(edges, digests, side="right")
    return [np.flatnonzero(labels == label) for label in range(len(shares))]


def _is_dataset(given: object) -> bool:
    return all(hasattr(given, name) for name in ("features", "to_dict", "__len__"))


def _refuse_splits(given: object) -> None:
    """A `DatasetDict`, or any mapping of data sets, streamed or not."""
    splits = given if isinstance(given, Mapping) else {}
    if splits and all(hasattr(split, "features") for split in splits.values()):
        raise InputError(
            f"This {type(given).__name__} holds splits (it has: {', '.join(map(str, splits))}), "
            f'and a corpus is one of them. Choose a split, such as data["{next(iter(splits))}"].'
        )


def read_start(path: PathLike, reading: ReadConfig, count: int) -> tuple[Corpus, bool]:
    """The first `count` records of a file, and whether those are all. The rest is not read."""
    path = Path(path).expanduser()
    if is_prepared(path):
        documents, skipped = read_prepared(path, reading)
        if count >= len(documents):
            return Corpus._of(documents, skipped), True
        rows = documents.rows
        count = int(np.searchsorted(rows, rows[count - 1], side="right"))  # with all of its pieces
        return Corpus._of(documents[:count], (s for s in skipped if s.row < rows[count - 1])), False
    items = list(islice(stream(path, reading), count + 1))
    return Corpus._of(*_apart(items[:count])), len(items) <= count


def _apart(items: Iterable[Document | Skip]) -> tuple[list[Document], list[Skip]]:
    every = list(items)
    return [d for d in every if isinstance(d, Document)], [s for s in every if isinstance(s, Skip)]


Texts = Corpus | Iterable[str]


def as_corpus(texts: Texts) -> Corpus:
    return texts if isinstance(texts, Corpus) else Corpus(texts)


def listed(values: Iterable[Any], name: str) -> list[Any]:
    _refuse_splits(values)
    kind = type(values).__name__
    refusal = f"The {name} must be a list or column of strings, not a {kind}."
    # Each of these is iterable, but over characters, column names or whole rows.
    if isinstance(values, str | bytes | os.PathLike):
        raise InputError(f"{refusal} To read a file, use Corpus.read.")
    if isinstance(values, Mapping) or hasattr(values, "columns") or hasattr(values, "column_names"):
        keys = getattr(values, "column_names", None) or getattr(values, "columns", values)
        raise InputError(
            f'{refusal} Pass the column that holds them, such as data["text"] (it has: '
            f"{', '.join(map(str, keys))[:200]})."
        )
    if not isinstance(values, Iterable):
        raise InputError(refusal)
    rest = iter(values)
    first = list(islice(rest, 1))
    if first and isinstance(first[0], Mapping):
        raise InputError(
            f"The {name} must be strings, and these are rows with the columns "
            f"{', '.join(map(str, first[0]))[:200]}. Pass the column that holds them, such as "
            '(row["text"] for row in data).'
        )
    return [*first, *rest]
