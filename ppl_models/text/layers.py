"""Small layers that several networks use: a Gaussian's parameters, and recurrent layers."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

_MIN_SCALE = 1e-4
_UNIT_SCALE = math.log(math.e - 1)  # softplus of this is 1


class GaussianHead(nn.Module):
    """The three-layer MLP of eq. 16 to 18, from features to a Gaussian's `loc` and `scale`.

    It starts close to a standard normal.

    Args:
        features: The width of its input.
        dim: That of `loc` and of `scale`.
        hidden: That of the layers between.
        shortcut: Add a linear map to `loc`. Through the MLP alone, a latent takes far longer to
            carry information.

    Example:
        >>> loc, scale = ppl.GaussianHead(features=10, dim=3)(torch.zeros(5, 10))
        >>> scale.shape
        torch.Size([5, 3])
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


class _AlwaysTraining(nn.Module):
    def train(self, mode: bool = True) -> Self:
        """cuDNN has no backward pass in evaluation mode. With no dropout, the two are the same."""
        return super().train()


class GRU(_AlwaysTraining, nn.GRU):
    pass


class LSTM(_AlwaysTraining, nn.LSTM):
    pass
