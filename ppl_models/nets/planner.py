"""Eq. 19: a GRU over the sentence latents gives each sentence its plan."""

from typing import Self

from torch import Tensor, nn


class Planner(nn.Module):
    def __init__(self, local_dim: int, plan_dim: int) -> None:
        super().__init__()
        self.gru = nn.GRU(local_dim, plan_dim, batch_first=True)

    def train(self, mode: bool = True) -> Self:
        """cuDNN's GRU has no backward pass in evaluation mode, and this one has no dropout."""
        super().train(mode)
        self.gru.train()
        return self

    def forward(self, z: Tensor) -> Tensor:
        """[..., sentences, local_dim] -> [..., sentences, plan_dim]; plan i depends on z_1..i."""
        plans, _ = self.gru(z.reshape(-1, *z.shape[-2:]))
        return plans.reshape(*z.shape[:-1], -1)
