"""The likelihood of a document's tokens, as one event."""

from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ppl_models.text.batch import UNCOUNTED, Batch, pad
from ppl_models.text.decoders.base import Given, TokenDecoder
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.decoders.predictions import HeldPredictions
from ppl_models.text.decoders.tilted import TiltedDecoder


class Tokens(TorchDistribution):
    """prod_j p(x_j | x_<j, the plan of x_j's sentence, title), up to the first end-of-text.

    The decoder runs only when a value is scored, so drawing the latents alone is cheap.

    plans: [..., documents, sentences, plan_dim] or None;
    prompts: the ids given before each text.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        decoder: TokenDecoder | CountDecoder | HeldPredictions,
        batch: Batch,
        plans: Tensor | None,
        prompts: list[np.ndarray],
        batch_shape: tuple[int, ...] = (),
    ) -> None:
        self.decoder, self.plans, self.prompts = decoder, plans, prompts
        self.batch, self.sentence_mask, self.evenly_weighted = batch, batch.sentence_mask, True
        shape, planned = batch.tokens.shape, () if plans is None else plans.shape[:-2]
        whole = torch.broadcast_shapes(batch_shape, shape[:-1], planned)
        super().__init__(whole, shape[-1:], validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "Tokens":
        return Tokens(self.decoder, self.batch, self.plans, self.prompts, batch_shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        raise NotImplementedError("New text has no fixed shape. Use Run.generate or Run.decode.")

    def log_prob(self, value: Tensor) -> Tensor:
        return self.token_log_probs(value).sum(-1)

    @property
    def takes_one_pass(self) -> bool:
        """Whether one pass of the decoder serves any number of plans."""
        return isinstance(self.decoder, TiltedDecoder) and self.decoder.is_additive

    def held(self) -> HeldPredictions:
        """If it `takes_one_pass`, what scores the batch's tokens from that pass."""
        assert isinstance(self.decoder, TiltedDecoder)
        return self.decoder.held(self.batch.tokens, Given(*pad(self.prompts, self.batch.device)))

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

        prompt, mask = (rows(each, 1) for each in pad(self.prompts, value.device))
        plans = None if self.plans is None else rows(self.plans, 2)
        counts = self.batch.counts if value is self.batch.tokens else UNCOUNTED
        size = shape.numel()
        copies = size // len(self.batch) if value.dim() == 2 else 1
        counts = counts.times(size // len(self.batch))
        given = Given(prompt, mask, counts, self.evenly_weighted, copies)
        return self.decoder.token_log_probs(rows(value, 1), plans, given).reshape(*shape, -1)
