"""What a decoder predicts for a text with no plan, if the plan enters only its logits.

Such a decoder's states do not depend on the latents. So one pass gives the exact likelihood under
any number of plans:

    p(token) is in proportion to its plain chance times exp(gate * W[token] . plan).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppl_models.text.decoders.base import Given

_PLANS_AT_ONCE = 64  # each has a number for every row in every sentence


class Predictions(NamedTuple):
    """Of one document. A word is any token but a marker, and a row is one of the topic head's."""

    plain: Tensor  # [positions]: the log-probability of each token and marker
    places: Tensor  # [words]: each word's position
    rows: Tensor  # [words]: its row
    chances: Tensor  # [words, rows]: that of all tokens in each row together
    lengths: list[int]  # the words in each sentence

    def log_probs(self, table: Tensor, plans: Tensor) -> Tensor:
        """[rows, plan_dim], [particles, sentences, plan_dim] -> [particles, positions]"""
        gains = [self._gains(table, some) for some in plans.split(_PLANS_AT_ONCE)]
        return self.plain.expand(len(plans), -1).index_add(1, self.places, torch.cat(gains))

    def _gains(self, table: Tensor, plans: Tensor) -> Tensor:
        """[particles, words]: what the plans add to each word's log-probability."""
        tilts = plans.transpose(0, 1)[: len(self.lengths)] @ table.T  # [sentences, particles, rows]
        tilts = tilts - tilts.detach().amax(-1, keepdim=True)  # so that no exponential overflows
        parts = (each.split(self.lengths) for each in (self.rows, self.chances))
        gains = [
            tilt[:, rows] - (tilt.exp() @ chances.T).log()
            for tilt, rows, chances in zip(tilts.unbind(), *parts, strict=True)
        ]
        return torch.cat(gains, 1)


class HeldPredictions(NamedTuple):
    """It scores one batch in its decoder's place. No gradient reaches that decoder's networks."""

    documents: Sequence[Predictions]
    table: Tensor  # [rows, plan_dim]
    gate: Tensor  # [1]

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Given) -> Tensor:
        """As `Decoder.token_log_probs`, for copies of the batch's own tokens."""
        assert plans is not None
        by_document = (self.gate * plans).unflatten(0, (given.copies, -1)).unbind(1)
        each = zip(self.documents, by_document, strict=True)
        found = [document.log_probs(self.table, own) for document, own in each]
        padded = [pad(own, (0, tokens.shape[1] - own.shape[1])) for own in found]
        return torch.stack(padded, 1).flatten(0, 1)
