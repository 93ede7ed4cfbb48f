"""Samples, reconstructions and responsibilities from a run of a GMVAE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl_models.data.rows import Rows
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError
from ppl_models.infer import reconstruct as one_batch
from ppl_models.infer.mode import evaluating
from ppl_models.infer.traces import Guide, run_sites
from ppl_models.models.options import LayerOptions
from ppl_models.runs.abilities import ModelsVectors, require, require_guide

_AT_ONCE = 256


@torch.no_grad()
def sample(model: Any, n: int | None, condition: Any, noisy: bool, seed: int | None) -> Tensor:
    require(model, ModelsVectors)
    h = None if condition is None else Vectors(condition).rows().x
    model.require_sizes(model.dim, 0 if h is None else h.shape[1])
    if n is None:
        n = 1 if h is None else len(h)
    if n < 1 or (h is not None and len(h) not in (1, n)):
        raise InputError("n is 1 or more, and a condition has one row, or one for each sample.")
    blank = Rows(torch.zeros(n, model.dim), None if h is None else h.expand(n, -1))
    with evaluating(model, None, seed):
        p_x = run_sites(model, model.collate(blank))["x"]["fn"]
        return (p_x.sample() if noisy else p_x.mean).cpu()


def reconstruct(
    model: Any, guide: Guide | None, vectors: Any, output: str, seed: int | None
) -> Tensor:
    kind = LayerOptions.parse({"output": output}).output
    return _for_each(model, guide, vectors, seed, partial(one_batch.reconstruct, output=kind))


def component_shares(model: Any, guide: Guide | None, vectors: Any, seed: int) -> Tensor:
    return _for_each(model, guide, vectors, seed, one_batch.component_shares)


def _for_each(
    model: Any, guide: Guide | None, vectors: Any, seed: int | None, of: Callable[..., Tensor]
) -> Tensor:
    parts, guide = require(model, ModelsVectors).keep(vectors).parts(_AT_ONCE), require_guide(guide)
    with evaluating(model, guide, seed):
        return torch.cat([of(model, guide, model.collate(part)).cpu() for part in parts])
