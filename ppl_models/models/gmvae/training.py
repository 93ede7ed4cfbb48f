"""Fit a GMVAE, alone or as one stage of a larger training."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ppl_models.data.finite import in_validation_data
from ppl_models.data.vectors import Epoch, Rows, Vectors
from ppl_models.errors import InputError, counted
from ppl_models.guides import GMVAEGuide
from ppl_models.models.gmvae.objective import components_if
from ppl_models.protocol import require_guide
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.run.registry import built_with
from ppl_models.seeding import seeded
from ppl_models.train.config import TrainConfig
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.weights import joined

_HELD_OUT_SHARE = 0.05


def plan_gmvae(job: TrainingJob) -> TrainingPlan:
    """Vectors stay on disk, so the held-out rows are evenly spaced, and not chosen by a hash."""
    model, config = job.model, job.config
    if "conditioning" in (built_with(model) or ()) and not (model.condition_dim or model.started):
        raise InputError("--conditioning needs a condition for each vector: pass --condition.")
    given = model.keep(job.train)
    valid = None if job.valid is None else model.keep(job.valid)
    # A fingerprint reads every row, and so finds a NaN before any work is done.
    with in_validation_data():
        identity: dict[str, Any] = {"validation": "held out" if valid is None else _identity(valid)}
    identity |= {"training": _identity(given), "size of the training": len(given)}
    job.examples = given.rows(given.spread(3)).documents
    if not (model.started or config.freeze_model):
        with seeded(config.seed, torch.device("cpu")):
            start_pair(model, require_guide(job.guide), given)
    loader = vector_loader(model, given, valid, config)
    held_out = sum(map(len, loader.valid))
    documents = len(given) - held_out if valid is None else len(given)
    stage = job.stage(
        "gmvae",
        loader=loader,
        param_groups=whole_pair(model, job.guide, config),
        make_objective=partial(components_if, config.objective),
    )
    data = {"documents": documents, "valid_documents": held_out, "skipped": 0}
    return job.plan([stage], data=data | {"identity": identity})


def whole_pair(model: nn.Module, guide: Any, config: TrainConfig) -> dict[nn.Parameter, ParamGroup]:
    return dict.fromkeys(joined(model, guide).parameters(), ParamGroup(config.learning_rate))


def start_pair(model: Any, guide: nn.Module, vectors: Vectors) -> None:
    model.start_from(vectors)
    if isinstance(guide, GMVAEGuide):
        guide.start()


def vector_loader(
    model: Any, vectors: Vectors, valid: Vectors | None, config: TrainConfig
) -> Loader:
    """Without `valid`, some of `vectors` are held out."""
    source, size = vectors if valid is None else valid, config.batch_size
    most = int(_HELD_OUT_SHARE * len(vectors)) if valid is None else len(valid)
    chosen = source.spread(min(config.valid_size, most))
    left_out = chosen if valid is None else np.empty(0, dtype=int)
    batches: list[Rows] = [
        source.rows(chosen[at : at + size]) for at in range(0, len(chosen), size)
    ]
    return Loader(
        epoch=lambda seed: Epoch(vectors, size, seed, left_out),
        valid=batches,
        typical_tokens=size,
        collate=model.collate,
    )


def _identity(vectors: Vectors) -> str:
    return f"{counted(len(vectors), 'vector')} with the fingerprint {vectors.fingerprint()[:16]}"
