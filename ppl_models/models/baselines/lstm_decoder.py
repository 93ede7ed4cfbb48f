"""The word LSTM of hVAE and ARAE. Of a pretrained decoder it takes the tokenizer alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppl_models.infer.precision import LargeNetwork
from ppl_models.models.baselines.config import LSTMConfig
from ppl_models.models.baselines.shortlist import Shortlist
from ppl_models.text.checkpoints import context_length
from ppl_models.text.decoders.base import Given, TokenDecoder, count_before, select
from ppl_models.text.decoders.cross_entropy import target_log_probs
from ppl_models.text.indexing import spread
from ppl_models.text.layers import LSTM
from ppl_models.text.pretrained import Described
from ppl_models.text.tokenizer import Tokenizer


@dataclass
class _Cache:
    state: list[Tensor]  # h and c, [1, rows, width]

    def reorder_cache(self, rows: Tensor) -> None:
        self.state = [each[:, rows] for each in self.state]


class LSTMDecoder(TokenDecoder, LargeNetwork):
    """It reads the plan beside each token, and starts anew after each marker, if it has any."""

    def __init__(self, config: LSTMConfig, plan_dim: int, has_markers: bool) -> None:
        described, width = Described(config.decoder), config.lstm_width
        tokenizer = Tokenizer(described.tokenizer, context_length(described.config))
        super().__init__(tokenizer, described.config.get_text_config().vocab_size, has_markers)
        self.described, self.shortcut = described, config.shortcut
        always = [tokenizer.end, tokenizer.start, *[self.marker] * has_markers]
        self.shortlist = Shortlist(self.vocabulary + has_markers, config.common_tokens, always)
        self.embedding = nn.Embedding(self.shortlist.size, width)  # the output layer too
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.bias = nn.Parameter(torch.zeros(self.shortlist.size))
        self.lstm = LSTM(width + plan_dim, width, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout)

    @property
    def is_as_built(self) -> bool:
        return not self.bias.any()

    @torch.no_grad()
    def add_words(self, documents: Iterable[np.ndarray]) -> None:
        """Give the common tokens a row if they have none, and predict each new row's frequency."""
        known = 0 if self.is_as_built else self.shortlist.used
        frequencies = self.shortlist.add_words(documents, keep=known > 0)
        if self.is_as_built or self.shortlist.used > known:
            self.bias[known:] = frequencies[known:]

    def described_by(self, config: LSTMConfig) -> LSTMConfig:
        """A limit that the vocabulary does not reach is stored as none."""
        return config.model_copy(update={"common_tokens": 0} if self.shortlist.is_whole else {})

    def token_log_probs(self, tokens: Tensor, plans: Any, given: Given) -> Tensor:
        scored = count_before(tokens == self.tokenizer.end) == 0
        previous = torch.cat([given.prompt, tokens[:, :-1]], 1)
        plan = select(plans, count_before(tokens == self.marker))
        inputs = self._inputs(previous[scored], plan[scored])
        # Each sentence becomes a row of its own.
        begins = previous == self.marker
        begins[:, 0] = True
        begins = begins[scored]
        sentence = begins.cumsum(0) - 1
        place = torch.arange(len(begins), device=begins.device) - begins.nonzero()[sentence, 0]
        rows = inputs.new_zeros(int(sentence[-1]) + 1, int(place.max()) + 1, inputs.shape[-1])
        states = self.lstm(rows.index_put((sentence, place), inputs))[0][sentence, place]
        states = self.dropout(self._output(states, plan[scored]))
        targets = tokens[scored]
        with self.autocast(states.device):
            of_rows = target_log_probs(states, *self._head(), self.shortlist.rows[targets])
        return spread(of_rows + self.shortlist.log_shares[targets], scored)

    def next_log_probs(
        self, new: Tensor, plan: Any, cache: Any, said: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        goes_on = (new != self.marker)[None]
        state = None if cache is None else [each * goes_on for each in cache.state]
        states, state = self.lstm(self._inputs(new, plan[:, None]), state)
        of_rows = nn.functional.linear(self._output(states[:, 0], plan), *self._head()).log_softmax(
            -1
        )
        return of_rows[:, self.shortlist.rows] + self.shortlist.log_shares, _Cache(list(state))

    def follow_stored(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A run from before the shortcut has none, and its weights do not show that."""
        self.shortcut = options["shortcut"]
        return {"shortcut": self.shortcut}

    def _output(self, states: Tensor, plan: Tensor) -> Tensor:
        """With the shortcut, a plan can name its words long before the LSTM has learned to."""
        fitted = nn.functional.pad(plan, (0, states.shape[-1] - plan.shape[-1]))
        return self.norm(states) + fitted if self.shortcut else self.norm(states)

    def _head(self) -> tuple[Tensor, Tensor]:
        used = self.shortlist.used
        return self.embedding.weight[:used], self.bias[:used]

    def _inputs(self, previous: Tensor, plan: Tensor) -> Tensor:
        words = self.embedding(self.shortlist.rows[previous]) * self.embedding.embedding_dim**0.5
        return torch.cat([self.dropout(words), plan], -1)
