"""A GMVAE and its guide as a layer: each vector is replaced by its reconstruction."""

from typing import Any

import pyro
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.infer.mode import in_mode
from ppl_models.models.gmvae.config import LayerConfig
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.models.gmvae.reconstruct import reconstruct
from ppl_models.models.gmvae.tap import Place, Tap, Tapped


class StochasticLayer(nn.Module):
    """It draws in evaluation too, always in float32 and without its own dropout.

    straight_through: pass the gradient on as if the layer were not there. Otherwise none passes.
    """

    active: Tensor  # a buffer, so that a checkpoint knows whether the layer is in use yet

    def __init__(
        self, model: GMVAE, guide: Any, place: Place, output: str, straight_through: bool
    ) -> None:
        super().__init__()
        self.model, self.guide, self.place = model, guide, place
        self.output: Any = LayerConfig.parse({"output": output}).output
        self.straight_through = straight_through
        self.register_buffer("active", torch.tensor(True))
        self._tap: Tap | None = None

    def attach(self, network: nn.Module) -> None:
        if self._tap is not None:
            raise InputError("This layer is in a network already. Call remove() first.")
        self._tap = Tap(network, self.place, self)

    def remove(self) -> None:
        if self._tap is not None:
            self._tap.remove()
        self._tap = None

    def forward(self, output: Tapped) -> Tensor | None:
        if self.output == "read" or not self.active:
            return None
        x, rows = output.x, output.rows()
        self.model.require_sizes(
            x.shape[-1], 0 if rows.condition is None else rows.condition.shape[1]
        )
        if self.model.device != x.device:
            self.to(x.device)
        new, in_a_plate = x.detach().clone(), bool(get_plates())
        if len(rows):
            with (
                torch.autocast(x.device.type, enabled=False),
                in_mode(self, training=False),
                pyro.poutine.block(),  # its sites are no part of a program that calls it
                pyro.validation_enabled(False),
            ):
                new[output.mask] = reconstruct(
                    self.model, self.guide, rows, self.output, in_a_plate
                ).to(x)
        return new + (x - x.detach()) if self.straight_through else new
