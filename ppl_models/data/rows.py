"""A batch of vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_models.errors import counted


@dataclass(frozen=True, repr=False)
class Rows:
    """What a GMVAE and its guide are called with."""

    x: Tensor  # [vectors, dim]
    condition: Tensor | None = None  # [vectors, condition_dim]

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        conditions = [part.condition for part in parts if part.condition is not None]
        x = torch.cat([part.x for part in parts])
        return Rows(x, torch.cat(conditions) if conditions else None)

    def to(self, like: Tensor) -> "Rows":
        return Rows(self.x.to(like), None if self.condition is None else self.condition.to(like))

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return Rows(self.x[index], None if self.condition is None else self.condition[index])

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self), 'vector')}>"

    @property
    def documents(self) -> list["Rows"]:
        return [self[row : row + 1] for row in range(len(self))]

    @property
    def token_count(self) -> int:
        """Training reports its loss for each of these."""
        return len(self)

    @property
    def device(self) -> torch.device:
        return self.x.device
