"""A key/value cache that writes in place. That of transformers copies itself at every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_LEAST_ROOM = 128  # positions


def make_room(cache: Any) -> None:
    """For generation, which takes no gradient. Other kinds of layer and cache stay as they are."""
    for at, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[at] = _RoomyLayer(layer)


class _RoomyLayer(DynamicLayer):
    """`keys` and `values`, [rows, heads, positions, width], are the filled corners of buffers."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.keys: Tensor = layer.keys
        self.values: Tensor = layer.values
        self._buffers: list[Tensor] = [layer.keys, layer.values]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if end > self._buffers[0].shape[2]:
            room = max(2 * start, end, _LEAST_ROOM)
            self._buffers = [_widened(each, room) for each in (self.keys, self.values)]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[: len(new), :, start:end] = new
        self.keys, self.values = (buffer[: len(keys), :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        """Keep these rows, which are no more than there were. Only those that move are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for each in (self.keys, self.values):
            each[moved] = each[rows[moved]]
        self.keys, self.values = self.keys[: len(rows)], self.values[: len(rows)]


def _widened(filled: Tensor, room: int) -> Tensor:
    rows, heads, positions, width = filled.shape
    buffer = filled.new_empty(rows, heads, room, width)
    buffer[:, :, :positions] = filled
    return buffer
