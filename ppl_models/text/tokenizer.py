"""A decoder's tokenizer: it encodes a corpus, and decides which documents a model keeps."""

import copy
import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from ppl_models.data.config import DEFAULT_SPLITTER, LengthConfig, Splitter
from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document, Encoding, Skip, blocks
from ppl_models.data.lengths import fitted, report_splits
from ppl_models.data.prepared import StoredDocuments
from ppl_models.errors import InputError, counted, warn


class Tokenizer:
    """Wraps a tokenizer of transformers. `context` is the most positions that its decoder takes.

    Unless `chosen_splitter` is set, the first corpus decides it: a prepared one has its own.
    """

    def __init__(self, backend: Any, context: int) -> None:
        if not backend.is_fast or backend.eos_token_id is None:
            raise InputError(
                f"{backend.name_or_path} cannot be a decoder: that takes a causal language model "
                "whose tokenizer gives offsets and has an end-of-text token."
            )
        self.backend, self.context = backend, context
        self.chosen_splitter: Splitter | None = None
        self.take_boundaries_of(backend)
        self._line_end = backend("\n", add_special_tokens=False).input_ids[-1:]
        rules = json.loads(backend.backend_tokenizer.to_str())
        deciding = [rules[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        self.fingerprint = hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()
        # A text of more characters cannot fit, so it is not tokenised whole.
        self._most_characters = context * max(map(len, backend.get_vocab()))

    def take_boundaries_of(self, other: Any) -> None:
        """Begin and end documents with the same tokens as this tokenizer of transformers does."""
        self.backend.bos_token, self.backend.eos_token = other.bos_token, other.eos_token
        self.end: int = other.eos_token_id
        self.start: int = self.end if other.bos_token_id is None else other.bos_token_id

    @property
    def splitter(self) -> Splitter:
        return self.chosen_splitter or DEFAULT_SPLITTER

    @property
    def key(self) -> tuple[str, Splitter]:
        """All that a document's encoding depends on."""
        return self.fingerprint, self.splitter

    def encoding(self, document: Document) -> Encoding:
        if self.key not in document.encodings:
            self._encode([document])
        return document.encodings[self.key]

    def prompt(self, document: Document, titled: bool) -> np.ndarray:
        """What is given before the text: start-of-text, then any title and a blank line."""
        after = self._line_end * 2 or [self.start]
        return np.array([self.start, *([*self.encoding(document).title, *after] if titled else [])])

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def filter_by_length(
        self, corpus: Corpus, *, titles: bool, lengths: LengthConfig | None = None
    ) -> Corpus:
        """The documents and pieces that fit the decoder and `lengths`. Others join `skipped`."""
        self.chosen_splitter = self.chosen_splitter or corpus.origin.splitter or DEFAULT_SPLITTER
        skipped, lengths = list(corpus.skipped), lengths or LengthConfig.parse({})
        on_disk = self._has_stored(corpus)  # otherwise new tokens are kept with their documents
        kept: list[Any] = []  # the places of documents that stay on disk, or else documents
        for at, results in enumerate(self.sift(corpus, titles, lengths)):
            skipped += [each for each in results if isinstance(each, Skip)]
            documents = [each for each in results if isinstance(each, Document)]
            if on_disk and len(results) > 1:  # pieces are not in the file
                on_disk, kept = False, list(corpus.take(kept))
            kept += [at] * len(documents) if on_disk else documents
        return corpus.take(kept, skipped) if on_disk else Corpus._of(kept, skipped)

    def sift(
        self, items: Iterable[Document | Skip], titles: bool, lengths: LengthConfig
    ) -> Iterator[list[Document | Skip]]:
        """For each item: it or its pieces with their encodings, or why they do not fit."""
        altered, foreign, splits, measure = 0, False, [], _Measure(self, titles)
        for block in blocks(items):  # the backend's offsets take much memory
            documents = (d for d in block if isinstance(d, Document) and not self.is_huge(d))
            if new := [d for d in documents if self.key not in d.encodings]:
                foreign |= any(document.origin.splitter for document in new)
                altered += self._encode(new)
            for item in block:
                results: list[Document | Skip]
                results = [item] if isinstance(item, Skip) else [*fitted(item, measure, lengths)]
                splits += [len(results)] * (len(results) > 1)
                yield results
        report_splits(splits)
        if foreign:
            warn(
                "The corpus was prepared with another tokenizer or sentence splitter than the "
                "model's, so it is tokenised again."
            )
        if altered:
            warn(
                f"The decoder's tokenizer cannot spell {counted(altered, 'document')} exactly. "
                "The model trains on and scores the tokenizer's spelling instead."
            )

    def token_counts(self, corpus: Corpus) -> np.ndarray:
        if self._has_stored(corpus):
            return cast(StoredDocuments, corpus.documents).token_counts
        return np.array([len(self.encoding(document).tokens) for document in corpus], dtype=int)

    def is_huge(self, document: Document) -> bool:
        return len(document.text) > self._most_characters

    def overflows(self, document: Document, titles: bool) -> bool:
        if self.is_huge(document):
            return True
        # Markers count for a model without them too, so that all models keep the same documents.
        tokens, _, breaks, _ = self.encoding(document)
        return len(self.prompt(document, titles)) + len(tokens) + len(breaks) > self.context

    def _has_stored(self, corpus: Corpus) -> bool:
        return isinstance(corpus.documents, StoredDocuments) and corpus.documents.key == self.key

    def _encode(self, documents: Sequence[Document]) -> int:
        """Give each document its encoding. Returns how many do not decode to their text."""
        rules, texts = self._rules, [document.text for document in documents]

        def tokenise() -> tuple[list[Any], list[Any], int]:
            found = rules.encode_batch(texts, add_special_tokens=False)
            titles = rules.encode_batch(
                [d.title or "" for d in documents], add_special_tokens=False
            )
            spelled = rules.decode_batch([each.ids for each in found], skip_special_tokens=True)
            return found, titles, sum(a.strip() != b for a, b in zip(spelled, texts, strict=True))

        with ThreadPoolExecutor(1) as pool:  # the tokenizer lets go of the interpreter's lock
            tokenising = pool.submit(tokenise)
            breaks = [document.sentence_breaks(self.splitter) for document in documents]
            found, titles, altered = tokenising.result()
        for document, own, title, text_breaks in zip(documents, found, titles, breaks, strict=True):
            # A sentence takes every token that starts inside it, and has at least one.
            offsets = own.offsets if len(text_breaks) else []
            starts = [bisect_left(offsets, (at,)) for at in text_breaks]
            usable = [
                (start, at)
                for before, start, at in zip([0, *starts], starts, text_breaks, strict=False)
                if before < start < len(own)
            ]
            arrays = (
                own.ids,
                title.ids,
                [each[0] for each in usable],
                [each[1] for each in usable],
            )
            document.encodings[self.key] = Encoding(*(np.array(a, dtype=np.int32) for a in arrays))
        return altered

    @cached_property
    def _rules(self) -> Any:
        """The backend's own tokenizer, to which a special token's spelling is ordinary text."""
        rules = copy.deepcopy(self.backend.backend_tokenizer)
        rules.no_truncation(), rules.no_padding()
        rules.encode_special_tokens = True
        return rules

    def __getstate__(self) -> dict[str, Any]:
        """A copy of `_rules` would lose its last setting."""
        return {name: value for name, value in vars(self).items() if name != "_rules"}


@dataclass(frozen=True)
class _Measure:
    """A tokenizer's view of documents, for a model that reads their `titles` or does not."""

    tokenizer: Tokenizer
    titles: bool

    @property
    def splitter(self) -> Splitter:
        return self.tokenizer.splitter

    def token_count(self, document: Document) -> int:
        return len(self.tokenizer.encoding(document).tokens)

    def overflows(self, document: Document) -> bool:
        return self.tokenizer.overflows(document, self.titles)

    def can_split(self, document: Document) -> bool:
        """Every piece has the title, which must leave it room."""
        prompt = self.tokenizer.prompt(Document("", document.title), self.titles)
        return len(prompt) <= 0.9 * self.tokenizer.context

    def reason_to_skip(self, document: Document) -> str | None:
        if self.overflows(document):
            cause = "too long" if self.can_split(document) else "with a title too long"
            return f"{cause} for the decoder's {self.tokenizer.context:,} positions"
        tokens = self.tokenizer.encoding(document).tokens
        is_spelled = len(tokens) and self.tokenizer.end not in tokens
        return None if is_spelled else "beyond what the tokenizer can spell"
