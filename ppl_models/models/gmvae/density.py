"""How likely a layer's GMVAE finds the vectors that a network gives it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from ppl_models.data.vectors import Rows
from ppl_models.errors import InputError
from ppl_models.infer.check.sites import takes_particles
from ppl_models.infer.importance import chunk_for, importance_weights, log_mean
from ppl_models.infer.mode import evaluating, in_mode
from ppl_models.models.gmvae.layer import StochasticLayer
from ppl_models.models.gmvae.record import Call, run_network
from ppl_models.models.gmvae.tap import Tap, Tapped

_PARTICLES = 16
_AT_ONCE = 256  # vectors


class LogDensity(NamedTuple):
    """In nats. The lower it is, the less the text is like those that the GMVAE was fitted to.

    Attributes:
        tokens: For each vector, its text's `row`, its `position` there and its `log_density`.
    """

    tokens: pd.DataFrame

    @property
    def texts(self) -> pd.Series:
        """The mean over each text's vectors, by row. A sum would mostly measure the length."""
        return self.tokens.groupby("row").log_density.mean()


@torch.no_grad()
def log_density(
    layer: StochasticLayer, network: nn.Module, batches: Iterable[Any], call: Call | None, seed: int
) -> LogDensity:
    """The first dimension of what the layer is given runs over a batch's texts."""
    rows, values, done, size = [], [], 0, 0

    def handle(given: Tapped) -> None:
        nonlocal size
        size, vectors = len(given.mask), given.rows()
        rows.append(done + given.mask.nonzero()[:, 0].cpu().numpy())
        for at in range(0, len(vectors), _AT_ONCE):
            values.append(_log_p(layer, vectors[at : at + _AT_ONCE]))

    tap = Tap(network, layer.place, handle, first=True)
    try:
        with evaluating(layer.model, layer.guide, seed), in_mode(network, training=False):
            for batch in batches:
                size = 0
                run_network(network, batch, call)
                done += size
    finally:
        tap.remove()
    if not values:
        raise InputError(f'"{layer.place.at}" gave no vector to score.')
    table = pd.DataFrame({"row": np.concatenate(rows), "log_density": np.concatenate(values)})
    table.insert(1, "position", table.groupby("row").cumcount())
    return LogDensity(table.sort_values(["row", "position"], ignore_index=True))


def _log_p(layer: StochasticLayer, vectors: Rows) -> np.ndarray:
    """By importance sampling."""
    model, guide, batch = layer.model, layer.guide, layer.model.collate(vectors)
    with torch.autocast(model.device.type, enabled=False):  # the network may have its own
        chunk = chunk_for(model, batch) if takes_particles(model, guide, batch[:2]) else None
        drawn = importance_weights(model, guide, batch, _PARTICLES, chunk)
    return log_mean(drawn.log_weights).numpy()
