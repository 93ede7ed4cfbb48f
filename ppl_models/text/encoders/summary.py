"""Networks that sum a sequence up in one vector."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from ppl_models.infer.precision import LargeNetwork

_HEADS = 4


class SummaryTransformer(LargeNetwork):
    """The summary is the state of a first position of its own, H_0 in section 4.2.1."""

    _skips = False

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.summary = nn.Parameter(torch.randn(width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, _HEADS, 4 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, items: Tensor, mask: Tensor) -> Tensor:
        """items: [rows, length, width]; mask: [rows, length], False at padding -> [rows, width]."""
        return self.norm(self._states(items, mask)[:, 0])

    def in_context(self, items: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The state of each item, which has seen all the others, and the summary."""
        states = self.norm(self._states(items, mask))
        return states[:, 1:] * mask[..., None], states[:, 0]

    @torch.no_grad()
    def start_as_bag(self) -> None:
        """Make the first layer add the mean of all items, and the rest add nothing."""
        layers: Any = self.layers
        for layer in layers:
            for last in (layer.self_attn.out_proj, layer.linear2):
                last.weight.zero_(), last.bias.zero_()
        attention, same = layers[0].self_attn, torch.eye(len(self.summary))
        queries, _, values = attention.in_proj_weight.chunk(3)
        queries.zero_(), values.copy_(same), attention.out_proj.weight.copy_(same)
        attention.in_proj_bias.zero_()
        self.summary.copy_(-_positions(self.summary[None, None])[0])

    @contextmanager
    def skipping_idle_layers(self) -> Iterator[None]:
        """In this block one that is still a bag takes its mean directly, at a tenth of the cost."""
        layers: Any = self.layers
        self._skips = not layers[0].linear2.weight.any()
        try:
            yield
        finally:
            self._skips = False

    def _states(self, items: Tensor, mask: Tensor) -> Tensor:
        states = torch.cat([self.summary.expand(len(items), 1, -1), items], 1)
        states = states + _positions(states)
        padding = ~pad(mask, (1, 0), value=True)
        if self._skips:
            shares = normalize((~padding).to(states), p=1)[:, None]
            return states + shares @ self.get_submodule("layers.0.norm1")(states)
        with self.autocast(items.device):
            for layer in self.layers:
                states = layer(states, src_key_padding_mask=padding)
        return states.to(items.dtype)


class SummaryConvolution(nn.Module):
    """hVAE's: the summary is each channel's largest value. Its methods are the Transformer's."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    @torch.no_grad()
    def start_as_bag(self) -> None:
        """Make each layer pass its items on, with little of their neighbours."""
        layers: Any = self.layers
        for layer in layers:
            layer.weight.mul_(0.3).add_(nn.init.dirac_(torch.empty_like(layer.weight)))

    def forward(self, items: Tensor, mask: Tensor) -> Tensor:
        return self.in_context(items, mask)[1]

    def in_context(self, items: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        states = items.mT * mask[:, None]  # [rows, width, length]
        for layer in self.layers:
            states = layer(states).relu() * mask[:, None]  # so padding is never the largest
        return self.norm(states.mT) * mask[..., None], self.norm(states.amax(-1))


Summary = type[SummaryTransformer] | type[SummaryConvolution]


def _positions(states: Tensor) -> Tensor:
    """Sinusoids, which put no limit on the length."""
    _, length, width = states.shape
    rates = 10 ** torch.linspace(0, -4, width // 2, device=states.device, dtype=states.dtype)
    angles = torch.arange(length, device=states.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], -1)
