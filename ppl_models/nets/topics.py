"""The topic head: a plan's direct say in which words come."""

from typing import NamedTuple

from torch import Tensor, nn

from ppl_models.nets.lexicon import WordTable


class TopicTerm(NamedTuple):
    """vectors @ table.T is added to the decoder's logits."""

    vectors: Tensor  # [positions, plan_dim]
    table: Tensor  # [vocabulary, plan_dim]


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

    def term(self, states: Tensor, plan: Tensor) -> TopicTerm:
        return TopicTerm(
            self.gated(states, plan), self.words.weight.index_select(0, self.words.rows)
        )

    def logits(self, states: Tensor, plan: Tensor) -> Tensor:
        """The same term, multiplied out: [positions, vocabulary]."""
        return (self.gated(states, plan) @ self.words.weight.T).index_select(1, self.words.rows)
