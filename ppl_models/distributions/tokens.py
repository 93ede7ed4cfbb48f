"""The likelihood of a document's tokens, as one event."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.data.batch import pad
from ppl_models.nets.counts import CountDecoder
from ppl_models.nets.decoder import Decoder
from ppl_models.nets.decoding import Decoding


class Tokens(TorchDistribution):
    """prod_j p(x_j | x_<j, the plan of x_j's sentence, title), up to the first end-of-text.

    The decoder runs only when a value is scored, so drawing the latents alone is cheap.

    shape: [..., documents, positions]; plans: [..., documents, sentences, plan_dim] or None;
    prompts: the ids given before each text.
    `on_backward` is called when a score is trained on.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        decoder: Decoding | CountDecoder,
        shape: tuple[int, ...],
        plans: Tensor | None,
        prompts: list[np.ndarray],
        on_backward: Callable[[Tensor], None],
    ) -> None:
        self.decoder, self.plans, self.prompts = decoder, plans, prompts
        self.on_backward = on_backward
        batch_shape = torch.broadcast_shapes(shape[:-1], () if plans is None else plans.shape[:-2])
        super().__init__(batch_shape, torch.Size(shape[-1:]), validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "Tokens":
        shape = (*batch_shape, *self.event_shape)
        return Tokens(self.decoder, shape, self.plans, self.prompts, self.on_backward)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        raise NotImplementedError("New text has no fixed shape. Use Run.generate or Run.decode.")

    def log_prob(self, value: Tensor) -> Tensor:
        total = self.token_log_probs(value).sum(-1)
        if not total.requires_grad:
            return total
        # `backward` reaches every leaf, as it does the weights. A gradient in z alone does not.
        witness = torch.zeros((), device=total.device, requires_grad=True)
        witness.register_hook(self.on_backward)
        return total + witness

    def sentence_log_prob(self, value: Tensor, i: int, caches: dict[int, Any]) -> Tensor:
        """log p(x_i | x_<i), [particles, documents], and 0 for a document that has ended.

        `caches` holds each document's key/value cache, with a row for each particle. It is empty at
        first, and each call reads one more sentence into it.
        """
        assert isinstance(self.decoder, Decoder) and self.plans is not None
        log_probs = self.plans.new_zeros(self.batch_shape)
        for d, (tokens, prompt) in enumerate(zip(value, self.prompts, strict=True)):
            if i > (tokens == self.decoder.marker).sum():
                caches.pop(d, None)
                continue
            log_probs[:, d], caches[d] = self.decoder.sentence_log_probs(
                tokens, i, self.plans[:, d, i], value.new_tensor(prompt), caches.get(d)
            )
        return log_probs

    def token_log_probs(self, value: Tensor) -> Tensor:
        """[..., documents, positions]: each token's own term, and 0 at padding."""
        shape = torch.broadcast_shapes(value.shape[:-1], self.batch_shape)

        def rows(tensor: Tensor, event_dims: int) -> Tensor:
            event = tensor.shape[-event_dims:]
            return tensor.expand(*shape, *event).reshape(shape.numel(), *event)

        prompt, prompt_mask = pad(self.prompts, value.device)
        plans = None if self.plans is None else rows(self.plans, 2)
        log_probs = self.decoder.token_log_probs(
            rows(value, 1), plans, rows(prompt, 1), rows(prompt_mask, 1)
        )
        return log_probs.reshape(*shape, -1)
