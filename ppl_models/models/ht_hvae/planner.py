"""From the latents to each sentence's plan. Plan i depends on z_t and z_1..i alone."""

import torch
from torch import Tensor, nn

from ppl_models.infer.recurrence import recurrence
from ppl_models.text.layers import GRU


class Planner(nn.Module):
    """Eq. 19: a GRU over the sentence latents."""

    def __init__(self, local_dim: int, plan_dim: int) -> None:
        super().__init__()
        self.gru = GRU(local_dim, plan_dim, batch_first=True)

    def forward(self, z_t: Tensor, z: Tensor) -> Tensor:
        """[..., global_dim], [..., sentences, local_dim] -> [..., sentences, plan_dim]"""
        return recurrence(self.plan, z_t.unsqueeze(-2), z)

    def plan(self, z_t: Tensor, z: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """These sentences' plans, and the GRU's state after them."""
        if state is not None:
            z = z.expand(*state.shape[:-1], -1, -1)
            state = state.reshape(1, -1, state.shape[-1]).contiguous()
        states, _ = self.gru(z.reshape(-1, *z.shape[-2:]), state)
        states = states.reshape(*z.shape[:-1], -1)
        return states, states[..., -1, :]


class TopicPlanner(Planner):
    """A linear map plus an MLP of [GRU(z), z_i, z_t], so that z_t reaches the words directly."""

    def __init__(self, global_dim: int, local_dim: int, plan_dim: int) -> None:
        super().__init__(local_dim, plan_dim)
        width = plan_dim + local_dim + global_dim
        self.linear = nn.Linear(width, plan_dim)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * plan_dim), nn.GELU(), nn.Linear(4 * plan_dim, plan_dim)
        )

    def plan(self, z_t: Tensor, z: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        states, state = super().plan(z_t, z, state)
        parts = (states, z, z_t)
        shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        joined = torch.cat([part.expand(*shape, -1) for part in parts], -1)
        return self.linear(joined) + self.mlp(joined), state
