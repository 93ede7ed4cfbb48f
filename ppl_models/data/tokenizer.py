"""A decoder's tokenizer: it encodes a corpus, and decides which documents a model keeps."""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document, Encoding, Skip, blocks
from ppl_models.data.options import Lengths
from ppl_models.data.pieces import pieces
from ppl_models.data.prepared import StoredDocuments
from ppl_models.data.sentences import sentence_breaks
from ppl_models.errors import InputError, counted


class Tokenizer:
    """Wraps a tokenizer of transformers. `context` is the most positions that its decoder takes."""

    def __init__(self, backend: Any, context: int) -> None:
        if not backend.is_fast or backend.eos_token_id is None:
            raise InputError(
                f"{backend.name_or_path} cannot be a decoder: that takes a causal language model "
                "whose tokenizer gives offsets and has an end-of-text token."
            )
        self.backend = backend
        self.context = context
        self.end: int = backend.eos_token_id
        self.start: int = self.end if backend.bos_token_id is None else backend.bos_token_id
        line_end = backend("\n", add_special_tokens=False).input_ids[-1:]
        self._after_title = line_end * 2 or [self.start]
        rules = json.loads(backend.backend_tokenizer.to_str())
        deciding = [rules[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        self.fingerprint = hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()
        # A text of more characters cannot fit, so it is skipped without being tokenised.
        self._most_characters = context * max(map(len, backend.get_vocab()))

    def encoding(self, document: Document) -> Encoding:
        if self.fingerprint not in document.encodings:
            self._encode([document])
        return document.encodings[self.fingerprint]

    def prompt(self, document: Document, titled: bool) -> np.ndarray:
        """What is given before the text: start-of-text, then any title and a blank line."""
        title = [*self.encoding(document).title, *self._after_title] if titled else []
        return np.array([self.start, *title])

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def fitting(self, corpus: Corpus, *, titles: bool, lengths: Lengths | None = None) -> Corpus:
        """The documents that fit the decoder and `lengths`. The others join `skipped`."""
        if not self._has_stored(corpus):  # new tokens are kept in memory, with their documents
            corpus = Corpus._of(iter(corpus), corpus.skipped)
        lengths = lengths or Lengths.parse({})
        if lengths.split_long:
            split = [*self.sift(corpus, titles, lengths)]
            skips = corpus.skipped + [each for each in split if isinstance(each, Skip)]
            return Corpus._of((each for each in split if isinstance(each, Document)), skips)
        kept, skipped = [], list(corpus.skipped)
        for at, item in enumerate(self.sift(corpus, titles, lengths)):
            if isinstance(item, Skip):
                skipped.append(item)
            else:
                kept.append(at)
        return corpus._take(kept, skipped)

    def sift(
        self, items: Iterable[Document | Skip], titles: bool, lengths: Lengths
    ) -> Iterator[Document | Skip]:
        """Each document with its encoding, or in its place the reason why it does not fit."""
        altered, foreign = 0, False
        for block in blocks(items):  # the backend's offsets take much memory
            documents = (d for d in block if isinstance(d, Document) and not self._huge(d))
            if new := [d for d in documents if self.fingerprint not in d.encodings]:
                foreign |= any(document.encodings for document in new)
                altered += self._encode(new)
            for item in self._split(block, titles, lengths) if lengths.split_long else block:
                reason = isinstance(item, Document) and self._reason_to_skip(item, titles, lengths)
                yield Skip(item.row, reason) if reason else item
        if foreign:
            warnings.warn(
                "The corpus has another tokenizer's tokens: tokenising it again.", stacklevel=3
            )
        if altered:
            warnings.warn(
                f"The decoder's tokenizer cannot spell {counted(altered, 'document')} exactly. "
                "What is trained on and scored is its spelling.",
                stacklevel=3,
            )

    def token_counts(self, corpus: Corpus) -> np.ndarray:
        if self._has_stored(corpus):
            return cast(StoredDocuments, corpus.documents).token_counts
        return np.array([len(self.encoding(document).tokens) for document in corpus], dtype=int)

    def _has_stored(self, corpus: Corpus) -> bool:
        stored = corpus.documents
        return isinstance(stored, StoredDocuments) and stored.tokenizer == self.fingerprint

    def _huge(self, document: Document) -> bool:
        return len(document.text) > self._most_characters

    def _split(
        self, items: Iterable[Document | Skip], titles: bool, lengths: Lengths
    ) -> Iterator[Document | Skip]:
        def too_long(document: Document) -> bool:
            most = lengths.max_tokens or self.context
            return self._overflows(document, titles) or len(self.encoding(document).tokens) > most

        for item in items:
            is_long = isinstance(item, Document) and too_long(item)
            yield from pieces(cast(Document, item), too_long) if is_long else [item]

    def _overflows(self, document: Document, titles: bool) -> bool:
        if self._huge(document):
            return True
        # Markers count for a model without them too, so that all models keep the same documents.
        tokens, _, breaks, _ = self.encoding(document)
        return len(self.prompt(document, titles)) + len(tokens) + len(breaks) > self.context

    def _reason_to_skip(self, document: Document, titles: bool, lengths: Lengths) -> str | None:
        too_long = f"too long for the decoder's {self.context:,} positions"
        if self._huge(document):
            return too_long
        tokens = self.encoding(document).tokens
        if reason := lengths.reason_to_skip(len(tokens)):
            return reason
        if self.end in tokens:
            return "beyond what the tokenizer can spell"
        return too_long if self._overflows(document, titles) else None

    def _encode(self, documents: Sequence[Document]) -> int:
        """Give each document its encoding. Returns how many do not decode to their text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        texts = self.backend([d.text for d in documents], return_offsets_mapping=True, **options)
        titles = self.backend([d.title or "" for d in documents], **options)
        altered = 0
        for document, tokens, offsets, title in zip(
            documents, texts.input_ids, texts.offset_mapping, titles.input_ids, strict=True
        ):
            # A sentence takes every token that starts inside it, and has at least one.
            text_breaks = np.array(sentence_breaks(document.text), dtype=np.int32)
            token_breaks = np.searchsorted([start for start, _ in offsets], text_breaks)
            usable = (np.diff(token_breaks, prepend=0) > 0) & (token_breaks < len(tokens))
            arrays = (tokens, title, token_breaks[usable], text_breaks[usable])
            document.encodings[self.fingerprint] = Encoding(
                *(np.asarray(array, dtype=np.int32) for array in arrays)
            )
            altered += self.decode(tokens).strip() != document.text
        return altered


def report_skipped(corpus: Corpus) -> None:
    report_skips(len(corpus), corpus.skipped)


def report_skips(kept: int, skipped: Sequence[Skip]) -> None:
    """Warn of the documents that were left out. It is an error if that is all of them."""
    counts = Counter(skip.reason for skip in skipped)
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in counts.items())
    if not kept:
        raise InputError(f"There is no document to use{f' (skipped: {reasons})' * bool(reasons)}.")
    if reasons:
        total = counted(kept + len(skipped), "document")
        warnings.warn(f"Skipped {len(skipped):,} of {total}: {reasons}.", stacklevel=4)
