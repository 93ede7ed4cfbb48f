"""Plans for a text that is being written, and whose number of sentences is not known yet."""

from collections.abc import Callable

import torch
from torch import Tensor

from ppl_models.seeding import derive_seed, seeded


class GrowingPlans:
    """Extends each text's chain from the prior as the decoder asks for more sentences.

    draw_next: (z_{i-1}, z_t) -> z_i, for several texts; planner: (z_t, z) -> plans;
    chains: each text's z_0 and the z_i that are given;
    noise: a seed from which all texts share the chain's random numbers, or None.
    """

    def __init__(
        self,
        draw_next: Callable[[Tensor, Tensor], Tensor],
        planner: Callable[[Tensor, Tensor], Tensor],
        z_t: Tensor,
        chains: list[list[Tensor]],
        noise: int | None,
    ) -> None:
        self.draw_next, self.planner = draw_next, planner
        self.z_t, self.chains, self.noise = z_t, chains, noise
        self.plans = z_t.new_zeros(len(z_t), 0, 0)

    def __call__(self, sentences: int) -> Tensor:
        for i in range(self.plans.shape[1] + 1, sentences + 1):
            for chain, z_i in zip(self.chains, self._draw(i), strict=True):
                if len(chain) == i:
                    chain.append(z_i)
            z = torch.stack([torch.stack(chain[1 : i + 1]) for chain in self.chains])
            self.plans = self.planner(self.z_t, z)
        return self.plans

    def _draw(self, i: int) -> Tensor:
        previous = torch.stack([chain[i - 1] for chain in self.chains])
        if self.noise is None:
            return self.draw_next(previous, self.z_t)
        drawn = []
        for one, z_t in zip(previous.split(1), self.z_t.split(1), strict=True):
            with seeded(derive_seed(self.noise, "sentence", i), z_t.device):
                drawn.append(self.draw_next(one, z_t))
        return torch.cat(drawn)
