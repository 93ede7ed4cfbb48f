"""The topic head: a plan's direct say in which words come."""

import torch
from torch import Tensor, nn

from ppl_models.nets.cross_entropy import Added
from ppl_models.nets.lexicon import WordTable


class TopicHead(nn.Module):
    """logits += gate(state) * W plan. The gate lets the decoder say where a topic is of use."""

    def __init__(self, vocabulary: int, plan_dim: int, state_width: int) -> None:
        super().__init__()
        self.words = WordTable(vocabulary, plan_dim, scale=1.0)
        self.gate = nn.Linear(state_width, 1)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, -0.6)  # a gate of 0.7

    def gated(self, states: Tensor, plan: Tensor) -> Tensor:
        # A few dimensions of a decoder's state are a hundred times the others.
        return 2 * self.gate(states.tanh()).sigmoid() * plan

    def term(self, states: Tensor, plan: Tensor, up_to_a_shift: bool) -> Added:
        """Most tokens share row 0. Up to a shift of all logits, only the others have a term."""
        weight, rows = self.words.weight, self.words.rows
        ids = torch.arange(len(rows), device=rows.device)
        if not up_to_a_shift:
            return Added(self.gated(states, plan), weight.index_select(0, rows), ids)
        ids = rows.new_zeros(len(weight)).scatter_(0, rows, ids)[1:]
        # A small corpus leaves rows that no token has.
        is_used = rows[ids] == torch.arange(1, len(weight), device=rows.device)
        return Added(self.gated(states, plan), (weight[1:] - weight[0]) * is_used[:, None], ids)

    def logits(self, states: Tensor, plan: Tensor) -> Tensor:
        """The same term, multiplied out: [positions, vocabulary]."""
        return (self.gated(states, plan) @ self.words.weight.T).index_select(1, self.words.rows)
