"""p(tokens | plans, title): a causal language model, with sentence markers and a plan for each."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize

from ppl_models.text.decoders.base import Given, TokenDecoder, count_before, select
from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.text.decoders.cross_entropy import Added
from ppl_models.text.indexing import places, put, take
from ppl_models.text.lexicon import WordTable
from ppl_models.text.tokenizer import Tokenizer

_FIRST_MARKER_LOGIT = -3.2  # one marker in 25 tokens
_FIRST_GATE_LOGIT = -0.6  # a gate of 0.7
_GATE_SPEED = 10.0  # so that one number can go as far in a few steps as a layer's many would


class Planning(nn.Module):
    """The weights that a plan-following decoder has beside the pretrained ones."""

    def __init__(self, lm: CausalLM, plan_dim: int, marker_like: Tensor, reads_plan: bool) -> None:
        super().__init__()
        lm.require_free_inputs()
        self.marker_embedding = nn.Parameter(marker_like)
        self.marker_logit = nn.Linear(lm.output_width, 1)
        nn.init.zeros_(self.marker_logit.weight)
        nn.init.constant_(self.marker_logit.bias, _FIRST_MARKER_LOGIT)
        if reads_plan:
            self.to_input = nn.Linear(plan_dim, lm.input_width, bias=False)
            self.to_output = nn.Linear(plan_dim, lm.output_width, bias=False)
            # Small, so that training starts from the pretrained decoder and not from noise.
            nn.init.normal_(self.to_input.weight, std=1e-3)
            nn.init.normal_(self.to_output.weight, std=1e-3)


class Decoder(TokenDecoder):
    """With `plan_dim=None` this is the plain language model: no plans and no markers.

    At each position it first decides whether the sentence ends, then draws a token if not:
    p(marker) = sigmoid(m), p(token) = sigmoid(-m) softmax(logits). With `topics`, the plan also has
    a term of its own in the logits. If it `reads_plan`, the plan is added to the network's inputs
    and to its last states (eq. 20).
    """

    def __init__(
        self, lm: CausalLM, plan_dim: int | None, topics: bool = False, reads_plan: bool = True
    ) -> None:
        tokenizer = Tokenizer(lm.tokenizer, lm.context)
        super().__init__(tokenizer, lm.vocabulary, has_markers=plan_dim is not None)
        self.lm, self.reads_plan = lm, reads_plan and plan_dim is not None
        self.planning = (
            None if plan_dim is None else Planning(lm, plan_dim, self._full_stop(), reads_plan)
        )
        self.topics: TopicHead | None = None
        if topics and plan_dim is not None:
            gate = _state_gate(lm.output_width) if reads_plan else _EvenGate()
            self.topics = TopicHead(lm.vocabulary, plan_dim, gate)

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Given) -> Tensor:
        plan = None if plans is None else self.by_token(plans, tokens)
        states = self.states(tokens, self.bounded(plan), given)
        return self.scored(states, plan, tokens, given.counts.tokens, given.evenly_weighted)

    @property
    def has_topic_head(self) -> bool:
        return self.topics is not None

    def by_token(self, plans: Tensor, tokens: Tensor) -> Tensor:
        """Only earlier markers choose a position's plan, or the plan would give the token away."""
        return select(plans, count_before(tokens == self.marker))

    def bounded(self, plan: Any) -> Any:
        """What the network gets of a plan. A GRU's output is bounded as it is, but a topic plan is
        as large as its logits need."""
        return plan if self.topics is None else 2 * normalize(plan, dim=-1)

    def states(self, tokens: Tensor, bounded: Tensor | None, given: Given) -> Tensor:
        """The network's last state before each token, under each token's `bounded` plan.

        A prompt's last position predicts the first token, and so has the first plan. The others, a
        title's, have none.
        """
        prompt, lead = given.prompt, given.prompt_mask.sum(1, keepdim=True) - 1
        previous = torch.cat([prompt.gather(1, lead), tokens[:, :-1]], 1)
        return self._states_after(prompt[:, :-1], lead, self._inputs(previous, bounded))

    def with_plan(self, states: Tensor, bounded: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The states with the plan added, and log p of a sentence's ending there or going on."""
        if self.planning is None:
            return states, states.new_zeros(targets.shape)
        states, m = self._planned(self.planning, states, bounded)
        return states, logsigmoid(torch.where(targets == self.marker, m[..., 0], -m[..., 0]))

    def word_logits(self, states: Tensor, plan: Any, said: Tensor | None = None) -> Tensor:
        """[positions, vocabulary], for states with the plan added."""
        if self.topics is None:
            return self.lm.logits(states)
        added = self.topics.logits(states, plan)
        if said is not None:
            # Once a word is said, the network's own copying pushes for it too, which makes loops.
            times = added.new_zeros(len(said), self.marker + 1)
            times = times.scatter_add_(1, said, added.new_ones(said.shape))[:, :-1]
            added = torch.minimum(added, added / (1 + times))
        return self.lm.logits(states, added)

    def plan_table(self) -> tuple[Tensor, Tensor]:
        """The plan's direct term in the logits: plan_gate * (table plan)[each token's row]."""
        if self.topics is not None:
            return self.topics.words.weight, self.topics.words.rows
        assert self.planning is not None
        table = self.lm.scale * self.lm.head.weight @ self.planning.to_output.weight
        return table, torch.arange(len(table), device=table.device)

    def plan_gate(self, states: Tensor) -> Tensor:
        one = torch.ones_like(states[..., :1])
        return one if self.topics is None else self.topics.gated(states, one)

    def sentence_log_probs(
        self, tokens: Tensor, i: int, plan: Tensor, prompt: Tensor, cache: Any
    ) -> tuple[Tensor, Any]:
        """log p of one text's sentence i under each row's plan, [rows], and the cache after it.

        tokens, prompt: the whole text's, with no rows; plan: [rows, plan_dim];
        cache: as the sentence before left it, or None for the first.
        """
        in_sentence = count_before(tokens == self.marker) == i
        in_sentence &= count_before(tokens == self.tokenizer.end) == 0
        previous, targets = torch.cat([prompt[-1:], tokens[:-1]])[in_sentence], tokens[in_sentence]
        rows, length = len(plan), len(targets)
        plans = plan[:, None].expand(-1, length, -1)
        inputs = self._inputs(previous.expand(rows, -1), self.bounded(plans))
        if cache is None:
            inputs = torch.cat([self.lm.embedding(prompt[:-1]).expand(rows, -1, -1), inputs], 1)
        states, cache = self.lm.step(inputs, cache)
        return self.scored(states[:, -length:], plans, targets.expand(rows, -1), None).sum(1), cache

    def next_log_probs(
        self, new: Tensor, plan: Tensor | None, cache: Any, said: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        last = self._inputs(new[:, -1], bounded := self.bounded(plan))
        inputs = torch.cat([self.lm.embedding(new[:, :-1]), last[:, None]], 1)
        states, cache = self.lm.step(inputs, cache)
        states = states[:, -1]
        if self.planning is None:
            return self.lm.logits(states).log_softmax(-1), cache
        states, m = self._planned(self.planning, states, bounded)
        words = logsigmoid(-m) + self.word_logits(states, plan, said).log_softmax(-1)
        return torch.cat([words, logsigmoid(m)], -1), cache

    def _inputs(self, previous: Tensor, bounded: Tensor | None) -> Tensor:
        """Eq. 20: token embedding plus plan. The network adds the positions."""
        if self.planning is None:
            return self.lm.embedding(previous)
        is_marker = previous == self.marker
        words = self.lm.embedding(previous.masked_fill(is_marker, 0))
        embedded = torch.where(is_marker[..., None], self.planning.marker_embedding, words)
        return embedded + self.planning.to_input(bounded) if self.reads_plan else embedded

    def _states_after(self, title: Tensor, lengths: Tensor, inputs: Tensor) -> Tensor:
        """The states at `inputs`, when each row first reads that many tokens of its title."""
        if not (longest := title.shape[1]):
            return self.lm.states(inputs)
        # All padding goes to the right, where a causal model needs no mask to ignore it.
        both = torch.cat([self.lm.embedding(title), inputs], 1)
        at = torch.arange(min(both.shape[1], self.lm.context), device=inputs.device)
        states = self.lm.states(select(both, torch.where(at < lengths, at, at - lengths + longest)))
        return select(states, at[: inputs.shape[1]] + lengths)

    def scored(
        self,
        states: Tensor,
        plan: Any,
        targets: Tensor,
        count: int | None,
        evenly_weighted: bool = True,
    ) -> Tensor:
        """[rows, positions]. The vocabulary is scored at the `count` targets that are tokens."""
        scored = count_before(targets == self.tokenizer.end) == 0
        states, ends = self.with_plan(states, self.bounded(plan), targets)
        at = places(scored & (targets != self.marker), count)
        states, added = take(states, at), None
        if self.topics is not None:
            added = self.topics.term(states, take(plan, at), up_to_a_shift=self.lm.cap is None)
        return torch.where(scored, ends, 0) + put(
            self.lm.log_probs(states, take(targets, at), added, evenly_weighted), at, targets
        )

    @property
    def is_as_built(self) -> bool:
        """Any step with the decoder moves the marker's head, and so does a start from the data."""
        if self.planning is None:
            return True
        weight, bias = self.planning.marker_logit.weight, self.planning.marker_logit.bias
        is_moved = weight.any() or not torch.allclose(bias, bias.new_tensor(_FIRST_MARKER_LOGIT))
        return not (is_moved or (self.topics is not None and self.topics.words.is_started))

    @torch.no_grad()
    def start_marker(self, share: float) -> None:
        """`share` of all symbols are markers."""
        assert self.planning is not None
        self.planning.marker_logit.bias.fill_(math.log(share / (1 - share)))

    def _planned(
        self, planning: Planning, states: Tensor, bounded: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The states with the plan added (section 4.2.2), and the marker's logit m."""
        if self.reads_plan:
            states = states + planning.to_output(bounded)
        return states, planning.marker_logit(states)

    @torch.no_grad()
    def _full_stop(self) -> Tensor:
        """The marker starts as a full stop, after which the decoder already expects a sentence."""
        ids = self.lm.tokenizer("x.", add_special_tokens=False).input_ids or [self.tokenizer.end]
        return self.lm.embedding(torch.tensor(ids[-1])).clone()


def _state_gate(state_width: int) -> nn.Linear:
    """It lets the decoder say where a topic is of use."""
    gate = nn.Linear(state_width, 1)
    nn.init.zeros_(gate.weight)
    nn.init.constant_(gate.bias, _FIRST_GATE_LOGIT)
    return gate


class _EvenGate(nn.Module):
    """One for all positions. A sentence's words then share one exponential of the plan's term."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([_FIRST_GATE_LOGIT / _GATE_SPEED]))

    def forward(self, states: Tensor) -> Tensor:
        return (_GATE_SPEED * self.bias).expand(*states.shape[:-1], 1)


class TopicHead(nn.Module):
    """logits += gate(state) * W plan, with a gate between 0 and 2."""

    def __init__(self, vocabulary: int, plan_dim: int, gate: nn.Module) -> None:
        super().__init__()
        self.words, self.gate = WordTable(vocabulary, plan_dim, scale=1.0), gate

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
