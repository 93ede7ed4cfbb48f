"""Texts as tokens with some of them masked, for a model that fills those."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.config import DEFAULT_SPLITTER, LengthConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document, Skip
from ppl_models.data.lengths import fitted, report_splits
from ppl_models.errors import InputError, counted
from ppl_models.models.norbert.masking import choose_words, is_word
from ppl_models.seeding import derive_seed
from ppl_models.text.batch import pad

_BLOCK = 512  # texts for each call of the backend
_BERT_RATE, _BERT_MASKED, _BERT_RANDOM = 0.15, 0.8, 0.1


@dataclass(frozen=True)
class MaskedGroup(Sequence[Document]):
    """Documents, with the policy and the seed by which they are to be masked.

    unknown: the share of the other tokens that become the unknown token, as input and as target.
    """

    documents: Sequence[Document]
    policy: str | None
    seed: int
    unknown: float = 0.0

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: Any) -> Any:
        some = self.documents[index]
        return replace(self, documents=some) if isinstance(index, slice) else some


@dataclass(frozen=True, repr=False)
class MaskedBatch:
    """Each tensor is [documents, positions], with the tokenizer's special tokens and padding."""

    documents: Sequence[Document]
    inputs: Tensor
    targets: Tensor
    attention_mask: Tensor  # False at padding
    masked: Tensor
    scored: Tensor  # the positions that training learns from
    token_count: int  # how many those are

    def __len__(self) -> int:
        return len(self.documents)

    def __repr__(self) -> str:
        masks = counted(int(self.masked.sum()), "mask")
        return f"<Batch of {counted(len(self), 'document')}, {masks}>"


class MaskingTokenizer:
    """Wraps a tokenizer of transformers. `context` is the most positions that its model takes."""

    splitter = DEFAULT_SPLITTER  # only for choosing where a long document is cut

    def __init__(self, backend: Any, context: int) -> None:
        if not backend.is_fast or None in (backend.mask_token_id, backend.pad_token_id):
            raise InputError(
                f"{backend.name_or_path} cannot fill masks: that takes a masked language model "
                "whose tokenizer gives offsets, and has tokens for masks and padding."
            )
        self.backend, self.mask = backend, backend.mask_token_id
        framed = backend(backend.mask_token).input_ids
        at = framed.index(self.mask)
        self.before, self.after = framed[:at], framed[at + 1 :]
        self.room = context - len(framed) + 1
        self.ordinary = sorted({*range(len(backend))} - {*backend.all_special_ids})
        self._known: dict[int, np.ndarray] = {}  # by digest: each token's id, start and end
        self._most_characters = 100 * self.room  # a longer text is not worth tokenising

    def tokens(self, document: Document) -> np.ndarray:
        return self._spans(document)[:, 0]

    def encode(self, texts: Sequence[str]) -> Any:
        """A special token's spelling is ordinary text here."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.backend(list(texts), return_offsets_mapping=True, **options)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens), clean_up_tokenization_spaces=False).strip()

    def filter_by_length(self, corpus: Corpus, lengths: LengthConfig | None) -> Corpus:
        """The documents and pieces that fit the model and `lengths`. Others join `skipped`."""
        new = [d for d in corpus if d.digest not in self._known and not self.is_huge(d.text)]
        for at in range(0, len(new), _BLOCK):
            self._learn(new[at : at + _BLOCK])
        lengths = lengths or LengthConfig.parse({})
        results = [[*fitted(document, self, lengths)] for document in corpus]
        report_splits([len(each) for each in results if len(each) > 1])
        return Corpus._of(
            (item for each in results for item in each if isinstance(item, Document)),
            corpus.skipped + [item for each in results for item in each if isinstance(item, Skip)],
        )

    def token_count(self, document: Document) -> int:
        return len(self.tokens(document))

    def overflows(self, document: Document) -> bool:
        return self.is_huge(document.text) or self.token_count(document) > self.room

    def can_split(self, document: Document) -> bool:
        return True

    def reason_to_skip(self, document: Document) -> str | None:
        if self.overflows(document):
            return f"over the model's {self.room:,} tokens"
        return None if self.token_count(document) else "beyond what the tokenizer can spell"

    def is_huge(self, text: str) -> bool:
        return len(text) > self._most_characters

    def mask_batch(self, group: MaskedGroup, device: torch.device) -> MaskedBatch:
        documents, policy = group.documents, group.policy
        inputs, wanted, masked = zip(*(self._mask_document(d, group) for d in group), strict=True)
        targets, present = self.framed(wanted, device)
        edges = (len(self.before), len(self.after))
        is_masked = pad([np.pad(each, edges) for each in masked], device)[0].bool()
        scored, count = present, sum(map(len, masked)) + sum(edges) * len(masked)
        if policy == "bert":
            scored, count = is_masked, int(np.concatenate(masked).sum())
        given = self.framed(inputs, device)[0]
        return MaskedBatch(documents, given, targets, present, is_masked, scored, count)

    def framed(self, rows: Sequence[Any], device: torch.device) -> tuple[Tensor, Tensor]:
        """With the special tokens around each row, and a mask that is False at padding."""
        whole = [np.array([*self.before, *row, *self.after]) for row in rows]
        return pad(whole, device, self.backend.pad_token_id)

    @cached_property
    def words(self) -> list[str]:
        return [self.decode([token]) for token in range(len(self.backend))]

    @cached_property
    def are_words(self) -> Tensor:
        """[vocabulary]: False for punctuation and other signs."""
        return torch.tensor([is_word(each) for each in self.words])

    @cached_property
    def whole_words(self) -> Tensor:
        """[2, vocabulary]: the tokens that their own word gives, without a space and after one."""
        allowed = torch.zeros(2, len(self.backend), dtype=torch.bool)
        for spaced, lead in enumerate(("", " ")):
            again = self.encode([lead + self.words[token] for token in self.ordinary]).input_ids
            allowed[spaced, self.ordinary] = torch.tensor(
                [
                    ids == [token] and bool(self.words[token])
                    for token, ids in zip(self.ordinary, again, strict=True)
                ]
            )
        return allowed

    def _mask_document(
        self, document: Document, group: MaskedGroup
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The input, the target, and which tokens are masked."""
        policy, seed = cast(Any, group.policy), group.seed
        tokens, starts, ends = self._spans(document).T
        chance = random.Random(derive_seed(seed, "tokens", document.digest))
        masked = np.zeros(len(tokens), dtype=bool)
        if policy == "bert":
            count = max(1, int(_BERT_RATE * len(tokens) + chance.random()))
            masked[chance.sample(range(len(tokens)), count)] = True
        elif policy is not None:
            for start, end in choose_words(document.text, policy, seed):
                masked |= (starts < end) & (ends > start)
        inputs = tokens.copy()
        for at in np.flatnonzero(masked):
            draw = chance.random() if policy == "bert" else 0.0
            if policy == "disrupted" or draw > 1 - _BERT_RANDOM:
                inputs[at] = chance.choice(self.ordinary)
            elif draw < _BERT_MASKED:
                inputs[at] = self.mask
        if group.unknown:
            unknown = (np.array([chance.random() for _ in tokens]) < group.unknown) & ~masked
            inputs, tokens = (
                np.where(unknown, self.backend.unk_token_id, e) for e in (inputs, tokens)
            )
        return inputs, tokens, masked

    def _spans(self, document: Document) -> np.ndarray:
        if document.digest not in self._known:
            self._learn([document])
        return self._known[document.digest]

    def _learn(self, documents: Sequence[Document]) -> None:
        found = self.encode([document.text for document in documents])
        for document, ids, spans in zip(
            documents, found.input_ids, found.offset_mapping, strict=True
        ):
            rows = [(token, *span) for token, span in zip(ids, spans, strict=True)]
            self._known[document.digest] = np.array(rows, dtype=np.int32).reshape(-1, 3)
