"""The three-layer MLP that gives a Gaussian's parameters (eq. 16 to 18)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

_MIN_SCALE = 1e-4
_UNIT_SCALE = math.log(math.e - 1)  # softplus of this is 1


class GaussianHead(nn.Module):
    """features -> (loc, scale), close to a standard normal at first.

    shortcut: add a linear map to loc. Through the MLP alone, a latent takes far longer to fill.
    """

    def __init__(self, features: int, dim: int, hidden: int = 256, shortcut: bool = False) -> None:
        super().__init__()
        self.shortcut = nn.Parameter(torch.zeros(dim, features)) if shortcut else None
        last = nn.Linear(hidden, 2 * dim)
        nn.init.normal_(last.weight, std=0.01)
        nn.init.zeros_(last.bias)
        self.mlp = nn.Sequential(
            nn.Linear(features, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), last
        )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw_scale = self.mlp(features).to(features.dtype).chunk(2, dim=-1)
        if self.shortcut is not None:
            loc = loc + linear(features, self.shortcut)
        return loc, softplus(raw_scale + _UNIT_SCALE) + _MIN_SCALE
