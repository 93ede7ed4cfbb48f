"""A decoder's own way from a latent to its last state, as the first stage's topic head."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.lexicon import Lexicon

_MOST_ROWS = 6000
# Under the counts a plan must push harder than under a decoder, which knows part of it already.
_GAIN = 1 / 0.7
_RIDGE = 1e-2


class OutputTable:
    """A linear map A from a plan to the last state adds E A plan to the logits: E A is a table.

    E is the output embedding. Here it is held fixed, and all rare tokens share their mean row.

    counts: how often each token occurs.
    """

    def __init__(
        self, lm: CausalLM, to_output: Callable[[Tensor], Tensor], counts: np.ndarray
    ) -> None:
        self.lm, self.to_output = lm, to_output
        embedding = self.lm.scale * self.lm.head.weight.detach()
        shares = torch.from_numpy(counts).to(embedding)
        common = shares.argsort(descending=True, stable=True)[:_MOST_ROWS]
        self.rows = torch.zeros_like(shares, dtype=torch.long)
        self.rows[common] = torch.arange(1, len(common) + 1, device=common.device)
        rare = normalize(shares * (self.rows == 0), p=1, dim=0)
        basis = torch.cat([(rare @ embedding)[None], embedding[common]])
        self.basis = _GAIN * (basis - basis[1:].mean(0))

    def tilts(self, plans: Tensor, rows: Tensor) -> Tensor:
        with self.lm.autocast(plans.device):
            return self.to_output(plans) @ self.basis.index_select(0, rows).T


@torch.no_grad()
def start_output_map(decoder: Decoder, lexicon: Lexicon) -> None:
    """Make E A the nearest that it can be to the corpus's word vectors."""
    assert decoder.planning is not None
    weight, common = decoder.planning.to_output.weight, lexicon.rows.nonzero()[:, 0]
    if len(common) < 2:
        return
    basis = _GAIN * decoder.lm.scale * decoder.lm.head.weight.cpu().double()[common]
    vectors = normalize(lexicon.vectors[lexicon.rows[common], : weight.shape[1]]).double()
    basis = basis - basis.mean(0)
    gram = basis.T @ basis
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram), device="cpu")
    weight[:, : vectors.shape[1]] = torch.linalg.solve(gram, basis.T @ vectors).to(weight)
