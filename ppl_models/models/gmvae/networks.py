"""The GMVAE's networks: tanh MLPs, which can start as a given linear map."""

import torch
from torch import Tensor, nn

_LEAST_LOG_SCALE, _MOST_LOG_SCALE = -12.0, 12.0


class MLP(nn.Module):
    """`depth` linear layers, with tanh and dropout between them.

    correction: the last layer starts at zero, so it adds nothing until it is trained.
    """

    def __init__(
        self, inputs: int, outputs: int, hidden: int, depth: int, dropout: float, correction: bool
    ) -> None:
        super().__init__()
        self.trunk, width = nn.Sequential(), inputs
        for _ in range(depth - 1):
            self.trunk.extend([nn.Linear(width, hidden), nn.Tanh(), nn.Dropout(dropout)])
            width = hidden
        self.last = nn.Linear(width, outputs)
        if correction:
            self.clear()

    def gaussian(self, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Its output as a mean and a scale."""
        return loc_and_scale(self(*inputs))

    def clear(self) -> None:
        """Make the output zero for every input."""
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, *inputs: Tensor | None) -> Tensor:
        """The inputs that are not None are concatenated, after their rows are broadcast."""
        given = [each for each in inputs if each is not None]
        rows = torch.broadcast_shapes(*(each.shape[:-1] for each in given))
        return self.last(self.trunk(torch.cat([each.expand(*rows, -1) for each in given], -1)))


def loc_and_scale(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """From the first half of the last dimension, and the exponential of the second."""
    loc, log_scale = outputs.chunk(2, -1)
    return loc, log_scale.clamp(_LEAST_LOG_SCALE, _MOST_LOG_SCALE).exp()


class Standardiser(nn.Module):
    """It changes nothing until it is given its data's moments."""

    mean: Tensor
    scale: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))

    def start_from(self, x: Tensor) -> None:
        x = x.cpu().double()  # MPS has no float64
        spread = x.std(0, correction=0)
        # A dimension that hardly varies here would be magnified without bound when it does.
        least = 0.1 * spread[spread > 0].median().nan_to_num(10.0)
        self.mean.copy_(x.mean(0).to(self.mean.dtype))
        self.scale.copy_(spread.clamp(min=least).to(self.scale.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale

    def undo(self, standard: Tensor) -> Tensor:
        return self.mean + self.scale * standard
