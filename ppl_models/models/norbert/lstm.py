"""An LSTM encoder and decoder, with or without Luong's global attention (section 6)."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ppl_models.infer.precision import LargeNetwork

_LONGER = 5  # tokens by which a rewriting may exceed its source
_WORD_NORM = 3  # of an embedding at first, so that an early state can already name a word
_DISTANCE_COST = 3.0  # in an aligned attention's score, for each position
_SHORTCUT = 1 / 3  # of a word's input vector: enough to copy it, and little enough to overrule


class Point(nn.Module):
    """Changes nothing. It names a place for a layer, and shows that its mask and condition."""

    def forward(self, x: Tensor, mask: Tensor | None = None, condition: object = None) -> Tensor:
        return x


class Memory(NamedTuple):
    """What the decoder has of the source, and of what it has written."""

    source: Tensor  # [rows, positions, width]
    mask: Tensor  # [rows, positions]
    h: Tensor  # [layers, rows, width]
    c: Tensor
    written: int = 0


class SourceEncoder(nn.Module):
    """The decoder reads and writes with its word vectors too, and so soon learns to copy."""

    def __init__(self, vocabulary: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.words, self.dropout = nn.Embedding(vocabulary, width), nn.Dropout(dropout)
        nn.init.normal_(self.words.weight, std=_WORD_NORM / width**0.5)
        between = dropout * (layers > 1)
        self.lstm = nn.LSTM(width, width // 2, layers, dropout=between, bidirectional=True)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.words(tokens) * self.words.embedding_dim**0.5 / _WORD_NORM)

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's state, and the code: the last states of each layer and direction."""
        packed = pack_padded_sequence(self.embed(tokens), mask.sum(1).cpu(), True, False)
        states, (last, _) = self.lstm(packed)
        states = pad_packed_sequence(states, True, total_length=tokens.shape[1])[0]
        return states, last.transpose(0, 1).flatten(1)


class EncoderDecoder(LargeNetwork):
    """`code`, `states` and `contexts` are the three places for a layer.

    With `stepwise` set, the decoder takes one position at a time and calls `states`. With `aligned`
    set, the attention favours the position that is being written, and the context, which then holds
    the source's word vectors too, is added to the output.
    """

    def __init__(
        self, vocabulary: int, end: int, width: int, layers: int, dropout: float, attention: bool
    ) -> None:
        super().__init__()
        self.end, self.width, self.stepwise, self.aligned = end, width, False, False
        self.encoder = SourceEncoder(vocabulary, width, layers, dropout)
        self.to_cell = nn.Linear(layers * width, layers * width)
        between = dropout * (layers > 1)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=between)
        self.query = nn.Linear(width, width, bias=False) if attention else None
        self.combine = nn.Linear(2 * width, width, bias=False) if attention else None
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, vocabulary)
        self.head.weight = self.encoder.words.weight
        for name, weight in self.named_parameters():  # these read states, which are small
            if re.search("weight_ih_l[1-9]|combine|query", name):
                nn.init.normal_(weight, std=2 / weight.shape[1] ** 0.5)
        self.code, self.states, self.contexts = Point(), Point(), Point()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> Tensor:
        """What the output layer is given for each target, from the targets before it."""
        previous = torch.cat([torch.full_like(targets[:, :1], self.end), targets[:, :-1]], 1)
        return self._decode(previous, attention_mask, self._read(input_ids, attention_mask))[0]

    def rewrite(
        self, input_ids: Tensor, attention_mask: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> list[list[int]]:
        """Each row's tokens before the end that it writes. `choose` takes logits to tokens."""
        memory = self._read(input_ids, attention_mask)
        written = [torch.full_like(input_ids[:, 0], self.end)]
        going, limits = torch.ones_like(attention_mask[:, 0]), attention_mask.sum(1) + _LONGER
        while going.any():
            states, memory = self._decode(written[-1][:, None], going[:, None], memory)
            going = going & (len(written) < limits)
            written.append(torch.where(going, choose(self.head(states[:, 0])), self.end))
            going = going & (written[-1] != self.end)
        return [row[: row.index(self.end)] for row in torch.stack(written[1:], 1).tolist()]

    def _read(self, tokens: Tensor, mask: Tensor) -> Memory:
        source, code = self.encoder(tokens, mask)
        if self.aligned:
            source = source + _SHORTCUT * self.encoder.embed(tokens)
        code = self.code(code)
        h, c = (
            each.unflatten(1, (-1, self.width)).transpose(0, 1).contiguous()
            for each in (code, self.to_cell(code))
        )
        return Memory(source, mask, h, c)

    def _decode(self, previous: Tensor, mask: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        inputs, h, c = self.encoder.embed(previous), memory.h, memory.c
        if self.stepwise:
            tops = []
            for at in range(inputs.shape[1]):
                before, (_, (h, c)) = h[-1], self.lstm(inputs[:, at : at + 1], (h, c))
                tops.append(self.states(h[-1], mask[:, at], before))
                h = torch.cat([h[:-1], tops[-1][None]])
            top = torch.stack(tops, 1)
        else:
            top, (h, c) = self.lstm(inputs, (h, c))
        if self.query is not None and self.combine is not None:
            scores = self.query(top) @ memory.source.mT
            if self.aligned:
                here, there = (torch.arange(n, device=top.device) for n in scores.shape[1:])
                distances = (here[:, None] + memory.written - there).abs()
                scores = scores / self.width**0.5 - _DISTANCE_COST * distances
            weights = scores.masked_fill(~memory.mask[:, None], -torch.inf).softmax(-1)
            context = self.contexts(weights @ memory.source, mask)
            top = self.combine(torch.cat([context, top], -1)).tanh() + self.aligned * context
        return self.dropout(top), memory._replace(h=h, c=c, written=memory.written + top.shape[1])
