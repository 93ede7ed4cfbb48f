"""Optimus's p(tokens | z): a causal language model that reads z at its input and in each layer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from ppl_models.errors import InputError
from ppl_models.text.decoders.base import Given, TokenDecoder, count_before
from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.text.indexing import places, put, take
from ppl_models.text.tokenizer import Tokenizer

_AT_ONCE = 64


class MemoryDecoder(TokenDecoder):
    """A text has one plan, z, and no markers.

    One map of z is added to every input embedding. Another gives each layer one more key and value
    to attend to, which take no position.
    """

    def __init__(self, lm: CausalLM, dim: int) -> None:
        super().__init__(Tokenizer(lm.tokenizer, lm.context), lm.vocabulary, has_markers=False)
        lm.require_free_inputs()
        self.lm = lm.eval()
        own = self._start_of_text()
        lm.train()
        self.shapes = [each.shape for each in own]
        self.to_input = nn.Linear(dim, lm.input_width, bias=False)
        self.to_memory = nn.Linear(dim, sum(each.numel() for each in own))
        # Small, and the memory a copy of what the decoder sees already, so that training starts
        # near the pretrained decoder.
        nn.init.normal_(self.to_input.weight, std=1e-3)
        nn.init.normal_(self.to_memory.weight, std=1e-2)
        self.to_memory.bias.data = torch.cat([each.flatten() for each in own])

    def token_log_probs(self, tokens: Tensor, plans: Any, given: Given) -> Tensor:
        states, _ = self._read(torch.cat([given.prompt, tokens[:, :-1]], 1), plans[:, 0], None)
        at = places(count_before(tokens == self.tokenizer.end) == 0, given.counts.tokens)
        return put(
            self.lm.log_probs(take(states, at), take(tokens, at), None, given.evenly_weighted),
            at,
            tokens,
        )

    def next_log_probs(
        self, new: Tensor, plan: Any, cache: Any, said: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        states, cache = self._read(new, plan, cache)
        return self.lm.logits(states[:, -1]).log_softmax(-1), cache

    def last_value(self, z: Tensor) -> Tensor:
        """The memory's value in the last layer."""
        last = slice(-self.shapes[-1].numel(), None)
        return nn.functional.linear(z, self.to_memory.weight[last], self.to_memory.bias[last])

    @torch.no_grad()
    def linearise(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Start-of-text's last value, and the last state's Jacobian there, averaged over `tokens`.

        A decoder gives much of its attention to the first position, and so to the memory. That
        makes the last value a nearly linear way from z to the logits.
        """
        size, means = self.shapes[-1].numel(), []
        bias = torch.cat([each.flatten() for each in self._start_of_text()]).to(self.to_memory.bias)
        steps = nn.functional.pad(torch.eye(size, device=bias.device), (len(bias) - size, 0, 1, 0))
        inputs, positions = self.lm.embedding(tokens), torch.arange(len(tokens), device=bias.device)
        for some in steps.split(_AT_ONCE):  # the first is no step
            given = inputs.expand(len(some), -1, -1), self._cache_of(bias + some)
            means.append(self.lm.step(*given, position_ids=positions[None])[0].mean(1))
        return bias[-size:], torch.cat(means)[1:] - means[0][0]  # [size], [size, state width]

    def _read(self, tokens: Tensor, z: Tensor, cache: Any) -> tuple[Tensor, Any]:
        cache = self._memory(z) if cache is None else cache
        positions = torch.arange(tokens.shape[1], device=z.device) + cache.get_seq_length() - 1
        inputs = self.lm.embedding(tokens) + self.to_input(z)[:, None]
        return self.lm.step(inputs, cache, position_ids=positions[None])

    def _memory(self, z: Tensor) -> DynamicCache:
        with self.lm.autocast(z.device):  # in the precision of the keys that it will lie beside
            return self._cache_of(self.to_memory(z))

    def _cache_of(self, memory: Tensor) -> DynamicCache:
        parts: Any = memory.split([shape.numel() for shape in self.shapes], -1)
        parts = [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        cache = DynamicCache(config=self.lm.network.config)
        for layer, (key, value) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            cache.update(key, value, layer)
        return cache

    @torch.no_grad()
    def _start_of_text(self) -> list[Tensor]:
        """Its key and its value in each layer, [heads, 1, width]."""
        start = torch.tensor([[self.tokenizer.start]], device=self.lm.head.weight.device)
        layers = self.lm.step(self.lm.embedding(start), None)[1].layers
        if any(type(layer) is not DynamicLayer for layer in layers):
            raise InputError(
                f"{self.lm.source} cannot be Optimus's decoder: each layer must attend to all "
                "earlier positions."
            )
        return [each[0] for layer in layers for each in (layer.keys, layer.values)]
