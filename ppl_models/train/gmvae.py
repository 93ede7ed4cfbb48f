"""The stage that fits a GMVAE, alone or as one step of a larger training."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_models.data.rows import Rows
from ppl_models.data.vectors import Epoch, Vectors
from ppl_models.models.gmvae import GMVAE
from ppl_models.train.feed import Feed
from ppl_models.train.kl_weights import kl_weights_for
from ppl_models.train.optimiser import Pace
from ppl_models.train.options import Training
from ppl_models.train.svi import SVIStage

KL_NAMES = {"w": "kl_w", "z": "kl_z"}


def start_pair(model: GMVAE, guide: Any, vectors: Vectors) -> None:
    model.start_from(vectors)
    if hasattr(guide, "start"):
        guide.start()


def vector_feed(
    vectors: Callable[[], Vectors], size: int, left_out: np.ndarray, held_out: Rows | None
) -> Feed:
    """`vectors` is first called when the stage begins."""
    return Feed(
        epoch=lambda seed: Epoch(vectors(), size, seed, left_out),
        valid=[]
        if held_out is None
        else [held_out[at : at + size] for at in range(0, len(held_out), size)],
        typical_tokens=size,
    )


def gmvae_stage(
    model: GMVAE,
    guide: Any,
    elbo: Any,
    feed: Feed,
    options: Training,
    own_objective: bool = False,
    **more: Any,
) -> SVIStage:
    weights = None if own_objective else kl_weights_for(options, KL_NAMES, warming=KL_NAMES)
    paces = dict.fromkeys([*model.parameters(), *guide.parameters()], Pace(options.learning_rate))
    return SVIStage("gmvae", model, guide, elbo, feed, KL_NAMES, weights, paces, options, **more)
