"""The decoder whose plan enters only its logits, and which so need not read a text twice."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.infer.precision import memory_of
from ppl_models.text.decoders.base import Given
from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.text.decoders.cross_entropy import CHUNK_LOGITS
from ppl_models.text.decoders.planned import Decoder, TopicHead
from ppl_models.text.decoders.predictions import HeldPredictions, Predictions

_REMEMBERED = 4096  # positions, beside those of the latest batch
_LEAST_CHANCE = 1e-30  # so that no normaliser is 0. It can only lower a likelihood


class TiltedDecoder(Decoder):
    """Within `remembering`, a guide that reads its predictions shares one pass with the model."""

    topics: TopicHead

    def __init__(self, lm: CausalLM, plan_dim: int) -> None:
        super().__init__(lm, plan_dim, topics=True, reads_plan=False)

    @property
    def is_additive(self) -> bool:
        """Whether `held` is exact. Gemma's cap on the logits would bend the plan's term."""
        return self.lm.cap is None

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Given) -> Tensor:
        assert plans is not None
        texts, once = tokens[: len(tokens) // given.copies], given.once()
        if self.is_additive and not self._is_learning():
            return self.held(texts, once).token_log_probs(tokens, plans, given)
        memory = memory_of(self) or {}
        keys, states = memory.pop("states", (None, None))
        if keys is None or keys != self._keys(texts, once)[0]:
            states = self.states(texts, None, once)
        plan, states = self.by_token(plans, tokens), states.repeat(given.copies, 1, 1)
        return self.scored(states, plan, tokens, given.counts.tokens, given.evenly_weighted)

    def held(self, tokens: Tensor, given: Given) -> HeldPredictions:
        """The predictions for these texts, [documents, positions], from one pass at most."""
        shared = memory_of(self)
        memory = {} if shared is None else shared
        known: dict[Hashable, Predictions] = memory.setdefault("predictions", {})
        keys, texts = self._keys(tokens, given)
        if not all(key in known for key in keys):
            with torch.set_grad_enabled(shared is not None and self._is_learning()):
                states = self.states(tokens, None, given)
            if states.requires_grad:  # the model is about to need them
                memory["states"] = keys, states
            for key, text, own, row in zip(keys, texts, states.detach(), tokens, strict=True):
                if key not in known:
                    known[key] = self._predict(own[: len(text)], row[: len(text)], text)
        wanted = {key: known.pop(key) for key in dict.fromkeys(keys)}
        while sum(len(each.plain) for each in known.values()) > _REMEMBERED:
            del known[next(iter(known))]
        known |= wanted
        table = self.topics.words.weight
        return HeldPredictions([wanted[key] for key in keys], table, self.plan_gate(table[0]))

    def _is_learning(self) -> bool:
        """Whether a gradient is to reach the networks, which `held` would not let it."""
        networks = {*self.parameters()} - {*self.topics.parameters()}
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in networks)

    def _keys(self, tokens: Tensor, given: Given) -> tuple[list[Any], list[np.ndarray]]:
        """All that each text's predictions depend on beside the weights, and it without padding."""
        rows, prompts, masks = (e.cpu().numpy() for e in (tokens, given.prompt, given.prompt_mask))
        is_end = rows == self.tokenizer.end
        texts = [row[kept] for row, kept in zip(rows, is_end.cumsum(1) == is_end, strict=True)]
        keys = [
            (text.tobytes(), prompt[mask].tobytes(), self.lm.precision, self.lm.training)
            for text, prompt, mask in zip(texts, prompts, masks, strict=True)
        ]
        return keys, texts

    @torch.no_grad()
    def _predict(self, states: Tensor, tokens: Tensor, text: np.ndarray) -> Predictions:
        """`text` is `tokens` on the CPU."""
        words, is_marker = self.topics.words, text == self.marker
        places = torch.from_numpy(np.flatnonzero(~is_marker)).to(tokens.device)
        _, plain = self.with_plan(states, None, tokens)
        states, tokens = states[places], tokens[places]
        chances = states.new_zeros(len(places), len(words.weight))
        most = max(1, CHUNK_LOGITS // 4 // self.vocabulary)
        for at in (slice(start, start + most) for start in range(0, len(places), most)):
            log_probs = self.lm.logits(states[at]).log_softmax(-1)
            plain[places[at]] += log_probs.gather(1, tokens[at, None])[:, 0]
            chances[at].scatter_add_(1, words.rows.expand_as(log_probs), log_probs.exp_())
        return Predictions(
            plain=plain,
            places=places,
            rows=words.rows[tokens],
            chances=chances.clamp_(min=_LEAST_CHANCE),
            lengths=np.bincount(is_marker.cumsum()[~is_marker], minlength=1).tolist(),
        )
