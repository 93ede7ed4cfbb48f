"""A decoder mixed, at each token, with n-grams and a cache. It stands in for the decoder."""

from typing import Any

import numpy as np
import torch
from ngrams import KneserNey, components, mixing_weights
from torch import Tensor

import ppl_models as ppl
from ppl_models.infer.mode import in_mode
from ppl_models.infer.traces import run_sites, values_of


class Mixture:
    """The counts are those of `train`. To them, a sentence's marker is one more token."""

    def __init__(self, model: Any, train: ppl.Corpus) -> None:
        self.model, self.decoder, self.end = model, model.decoder, model.decoder.tokenizer.end
        symbols = self.decoder.vocabulary + self.decoder.has_markers
        self.ngrams = KneserNey([*map(model.marked, train)], symbols, self.end)
        self.weights = np.full(4, 1 / 4)

    @torch.no_grad()
    def fit(self, guide: Any, valid: ppl.Corpus) -> None:
        """The weights with the highest ELBO, at one draw of each document's latents."""

        def probabilities(document: Any) -> np.ndarray:
            batch = self.model.collate([document])
            latents = None if guide is None else values_of(run_sites(guide, batch))
            tokens = run_sites(self.model, batch, given=latents)["tokens"]["fn"]
            own = tokens.token_log_probs(batch.tokens)[0].cpu().double().exp().numpy()
            return components(self.ngrams, self.model.marked(document), own)

        with in_mode(self.model, guide, training=False):
            self.weights = mixing_weights(np.hstack([*map(probabilities, valid)]))

    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Any) -> Tensor:
        """As the decoder's own, with a gradient for refinement."""
        # The mixture is share * p + rest, where p is the decoder's. Padding stays at log 1.
        share, rest = np.ones(tokens.shape), np.zeros(tokens.shape)
        for at, row in enumerate(tokens.cpu().numpy()):
            n = np.append(row == self.end, True).argmax() + 1
            at_0, at_1 = (
                self.weights @ components(self.ngrams, row[:n], np.full(len(row[:n]), p))
                for p in (0.0, 1.0)
            )
            share[at, :n], rest[at, :n] = at_1 - at_0, at_0
        own = self.decoder.token_log_probs(tokens, plans, given)
        return torch.logaddexp(own + own.new_tensor(share).log(), own.new_tensor(rest).log())
