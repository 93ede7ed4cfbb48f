"""Small layers that several networks use: a Gaussian's parameters, and recurrent layers."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, softplus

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

    Examples:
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

    @torch.no_grad()
    def start_as(self, weight: Tensor, bias: Tensor, scale: float) -> None:
        """Make `loc` this linear map of the features, with one `scale` for all.

        Two hidden units carry each dimension, since gelu(x) - gelu(-x) = x. Dimensions for which
        there are too few stay as they are.

        Args:
            weight: [dim, features]
            bias: [dim]
            scale: Above 0.

        Examples:
            >>> ppl.GaussianHead(3, 3).start_as(torch.eye(3), torch.zeros(3), scale=0.1)
        """
        layers: Any = self.mlp[::2]
        first, second, last = layers
        dim, n = len(weight), min(len(weight), second.in_features // 2)
        first.weight[: 2 * n] = torch.cat([weight[:n], -weight[:n]])
        first.bias[: 2 * n] = torch.cat([bias[:n], -bias[:n]])
        joining = torch.eye(n, second.in_features, device=weight.device)
        joining = joining - joining.roll(n, 1)
        second.weight[: 2 * n], second.bias[: 2 * n] = torch.cat([joining, -joining]), 0
        last.weight[:n], last.bias[:n] = joining, 0
        last.weight[dim : dim + n] = 0
        last.bias[dim : dim + n] = math.log(math.expm1(scale)) - _UNIT_SCALE
        if self.shortcut is not None:
            self.shortcut.zero_()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw_scale = self.mlp(features).to(features.dtype).chunk(2, dim=-1)
        if self.shortcut is not None:
            loc = loc + linear(features, self.shortcut)
        return loc, softplus(raw_scale + _UNIT_SCALE) + _MIN_SCALE


def principal_map(features: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The weight and bias that give these rows' first principal components, of variance 1."""
    mean = features.mean(0)
    _, sizes, directions = torch.linalg.svd((features - mean).cpu(), full_matrices=False)
    spread = (sizes[:dim] / len(features) ** 0.5)[:, None]
    weight = torch.where(spread > 1e-3 * spread[0] + 1e-6, directions[:dim] / spread, 0)
    weight = pad(weight, (0, 0, 0, dim - len(weight))).to(features)
    return weight, -weight @ mean


class FewWeights(nn.Module):
    """A few weights that a guide must learn in the decoder's few steps."""

    speed = 3.0  # so that they move faster than the other parameters under any optimiser


class _AlwaysTraining(nn.Module):
    def train(self, mode: bool = True) -> Self:
        """cuDNN has no backward pass in evaluation mode. With no dropout, the two are the same."""
        return super().train()


class GRU(_AlwaysTraining, nn.GRU):
    pass


class LSTM(_AlwaysTraining, nn.LSTM):
    pass
