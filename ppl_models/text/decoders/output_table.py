"""The HT-HVAE paper's decoder as a topic head, for the stage that runs without that decoder."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.lexicon import Lexicon

_MOST_ROWS = 6000
# Under the counts a plan must push harder than under a decoder, which knows part of it already.
_GAIN = 1 / 0.7
_RIDGE = 1e-2


class OutputTable:
    """The map A from a plan to the last state adds E A plan to the logits, so its table is E A.

    E is the output embedding. Here it is held fixed, and all rare tokens share their mean row.

    counts: how often each token occurs.
    """

    def __init__(self, decoder: Decoder, counts: np.ndarray) -> None:
        assert decoder.planning is not None
        self.lm, self.to_output = decoder.lm, decoder.planning.to_output
        embedding = self.lm.scale * self.lm.head.weight.detach().float()
        shares = torch.from_numpy(counts).to(embedding)
        common = shares.argsort(descending=True, stable=True)[:_MOST_ROWS]
        self.rows = torch.zeros_like(shares, dtype=torch.long)
        self.rows[common] = torch.arange(1, len(common) + 1, device=common.device)
        rare = normalize(shares * (self.rows == 0), p=1, dim=0)
        basis = torch.cat([(rare @ embedding)[None], embedding[common]])
        self.basis = _GAIN * (basis - basis[1:].mean(0))

    def tilts(self, plans: Tensor, size: int) -> Tensor:
        with self.lm.autocast(plans.device):
            return self.to_output(plans) @ self.basis[:size].T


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
