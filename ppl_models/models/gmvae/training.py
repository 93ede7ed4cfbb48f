"""Fit a GMVAE, alone or as one stage of a larger training."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from ppl_models.data.finite import in_validation_data
from ppl_models.data.vectors import Epoch, Rows, Vectors
from ppl_models.errors import InputError, counted
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.run.protocol import require_guide
from ppl_models.seeding import seeded
from ppl_models.train.completed import Completed
from ppl_models.train.config import TrainConfig
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.weights import joined

if TYPE_CHECKING:
    from ppl_models.models.gmvae.model import GMVAE

_HELD_OUT_SHARE = 0.05
_FEW = 1024  # rows. A run of format 1 knows its data by these alone


def plan_gmvae(job: TrainingJob) -> TrainingPlan:
    """Vectors stay on disk, so the held-out rows are evenly spaced, and not chosen by a hash."""
    model, config, basis = job.model, job.config, job.past.before
    if "conditioning" in getattr(model, "built_with", ()) and not (
        model.condition_dim or basis.started_from or job.past.resuming
    ):
        raise InputError("--conditioning needs a condition for each vector: pass --condition.")
    given = model.keep(job.train)
    source = given if job.valid is None else model.keep(job.valid)
    # The whole identities read every row, and so find a NaN before any work is done.
    with in_validation_data():
        whole_validation = "held out" if job.valid is None else _identity(source)
    whole_training = _identity(given)
    identity = {
        "validation": "held out" if job.valid is None else _identity(source, _FEW),
        "training": _identity(given, _FEW),
        "whole validation": whole_validation,
        "whole training": whole_training,
    }
    most = int(_HELD_OUT_SHARE * len(given)) if job.valid is None else len(source)
    chosen = source.spread(min(config.valid_size, most))
    left_out = chosen if job.valid is None else np.empty(0, dtype=int)
    job.examples = given.rows(given.spread(3)).documents
    # A trial may have started the weights from a few rows.
    outgrown = basis.started_from and basis.is_outgrown(len(given)) and basis.is_trial("gmvae")
    if outgrown or not basis.started_from:
        basis = Completed(started_from=len(given))
    if (outgrown or not model.started) and not (config.freeze_model or job.past.resuming):
        with seeded(config.seed, torch.device("cpu")):
            start_pair(model, require_guide(job.guide), given)
    held_out = source.rows(chosen) if len(chosen) else None
    loader = vector_loader(model, lambda: given, config.batch_size, left_out, held_out)
    data = {"documents": len(given) - len(left_out), "valid_documents": len(chosen), "skipped": 0}
    stage = job.stage("gmvae", loader=loader, param_groups=whole_pair(model, job.guide, config))
    return job.plan([stage], data=data | {"identity": identity}, basis=basis)


def whole_pair(model: "GMVAE", guide: Any, config: TrainConfig) -> dict[nn.Parameter, ParamGroup]:
    return dict.fromkeys(joined(model, guide).parameters(), ParamGroup(config.learning_rate))


def start_pair(model: "GMVAE", guide: Any, vectors: Vectors) -> None:
    model.start_from(vectors)
    if hasattr(guide, "start"):
        guide.start()


def vector_loader(
    model: "GMVAE",
    vectors: Callable[[], Vectors],
    size: int,
    left_out: np.ndarray,
    held_out: Rows | None,
) -> Loader:
    """`vectors` is first called when the stage begins."""
    return Loader(
        epoch=lambda seed: Epoch(vectors(), size, seed, left_out),
        valid=[]
        if held_out is None
        else [held_out[at : at + size] for at in range(0, len(held_out), size)],
        typical_tokens=size,
        collate=model.collate,
    )


def _identity(vectors: Vectors, most: int | None = None) -> str:
    return (
        f"{counted(len(vectors), 'vector')} with the fingerprint {vectors.fingerprint(most)[:16]}"
    )
