"""The word level of the guide (eq. 14): a batch -> one vector for each sentence, in order."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

from ppl_models.data.document import text_digest
from ppl_models.errors import InputError
from ppl_models.text.batch import Batch, pad, to_device
from ppl_models.text.checkpoints import context_length
from ppl_models.text.encoders.summary import Summary, SummaryTransformer
from ppl_models.text.pretrained import Pretrained, Source

_GROUP_POSITIONS = 1024  # padded positions for each call of a network
_MOST_KNOWN_NUMBERS = 2**29  # 2 GB


class ScratchWords(nn.Module):
    """Over the decoder's tokens, and trained from nothing. The paper's is a Transformer."""

    def __init__(
        self, vocabulary: int, width: int, layers: int, summary: Summary = SummaryTransformer
    ) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(vocabulary, width)
        self.reader = summary(width, layers)

    def forward(self, batch: Batch) -> Tensor:
        return self.encode(batch.sentence_tokens)

    def encode(self, rows: Sequence[np.ndarray]) -> Tensor:
        """Rows of token ids -> [rows, width]."""
        device, ends = self.embedding.weight.device, np.cumsum([*map(len, rows)])
        # One lookup for all groups, since each has a gradient of the whole table's size.
        vectors = self.embedding(to_device(np.concatenate([*rows, [0]]).astype(np.int64), device))
        places = np.split(np.arange(ends[-1]), ends[:-1])
        return _by_length(
            lambda at, mask: self.reader(nn.functional.embedding(at, vectors), mask), places, device
        )


class PretrainedWords(Pretrained):
    """The mean of a pretrained encoder's last states, over the sentence in its own tokens."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, AutoModel)
        self.require_all_weights()
        self.check_vocabulary(special=True)
        config = self.network.config
        if config.is_encoder_decoder:
            raise InputError(f"{source} cannot be an encoder: it is an encoder-decoder model.")
        self.width = config.hidden_size
        # RoBERTa reserves two positions.
        self.window = min(self.tokenizer.model_max_length, context_length(config) - 2)
        self._known: dict[int, np.ndarray] = {}  # by each text's digest
        self._known_at: object = None  # the state of the weights that those are for

    def forward(self, batch: Batch) -> Tensor:
        sentences = [sentence for document in batch.sentences for sentence in document]
        return self.encode(sentences, batch.device)

    def encode(self, texts: list[str], device: torch.device) -> Tensor:
        """While the rest trains and this is frozen, each text is read once and then remembered."""
        weights = [*self.parameters()]
        if any(each.requires_grad for each in weights):
            self._known.clear()
            return self._read(texts, device)
        state = (self.precision, *((id(each), each._version) for each in weights))
        if state != self._known_at:
            self._known, self._known_at = {}, state
        keys = [*map(text_digest, texts)]
        found = {key: self._known[key] for key in keys if key in self._known}
        if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in found}:
            found |= zip(new, self._read([*new.values()], device).cpu().numpy(), strict=True)
            if self.training and len(self._known) * self.width < _MOST_KNOWN_NUMBERS:
                self._known |= {key: found[key] for key in new}
        return to_device(np.stack([found[key] for key in keys]), device)

    def _read(self, texts: list[str], device: torch.device) -> Tensor:
        # A text longer than the encoder's window is read in several, and none of it is cut.
        windows = self.tokenizer(
            texts,
            max_length=self.window,
            truncation=True,
            return_overflowing_tokens=True,
            split_special_tokens=True,
        )
        sums = _by_length(self._sum_and_count, [np.array(ids) for ids in windows.input_ids], device)
        owner = to_device(np.array(windows.overflow_to_sample_mapping), device)
        totals = sums.new_zeros(len(texts), self.width + 1).index_add(0, owner, sums)
        return totals[:, :-1] / totals[:, -1:].clamp(min=1)

    def _sum_and_count(self, tokens: Tensor, mask: Tensor) -> Tensor:
        with self.autocast(tokens.device):
            states = self.network(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (
            nn.functional.pad(states.to(self.network.dtype), (0, 1), value=1) * mask[..., None]
        ).sum(1)


def _by_length(
    network: Callable[[Tensor, Tensor], Tensor], rows: Sequence[np.ndarray], device: torch.device
) -> Tensor:
    """Apply `network` to groups of similar length, so that one long row does not pad them all."""
    order = np.argsort([len(row) for row in rows], kind="stable")
    groups: list[list[np.ndarray]] = [[]]
    for index in order:
        if groups[-1] and (len(groups[-1]) + 1) * len(rows[index]) > _GROUP_POSITIONS:
            groups.append([])
        groups[-1].append(rows[index])
    vectors = torch.cat([network(*pad(group, device)) for group in groups])
    return vectors[to_device(np.argsort(order), device)]
