"""`train gmvae`"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ppl_models import processes
from ppl_models.data.options import MatrixReading
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted
from ppl_models.infer.mode import evaluating
from ppl_models.infer.reconstruct import health
from ppl_models.metrics.intervals import Interval, bootstrap
from ppl_models.models.gmvae import GMVAE
from ppl_models.models.options import Conditioning, GMVAEOptions
from ppl_models.recipes.comparable import estimator_conditions, require_comparable
from ppl_models.recipes.guide_lookup import build_guide, find_guide
from ppl_models.recipes.options import Scoring, VectorGuideChoice
from ppl_models.recipes.pair import objective_for, require_pair
from ppl_models.recipes.recipe import Course, Recipe
from ppl_models.recipes.scores import Scores, score_groups, summed
from ppl_models.seeding import seeded
from ppl_models.train.completed import Completed, Past
from ppl_models.train.gmvae import KL_NAMES, gmvae_stage, start_pair, vector_feed
from ppl_models.train.options import GMVAETraining, Training

_SCORED_AT_ONCE = 256
_HELD_OUT_SHARE = 0.05
_FEW = 1024  # rows. A run of format 1 knows its data by these alone


@dataclass(frozen=True)
class VectorScores(Scores):
    """`documents` counts the vectors."""

    kl_w: float
    kl_z: float
    explained_variance: float | None
    components_in_use: int
    components: int

    def against(self, other: "VectorScores") -> Interval:
        """This log p(x) less `other`'s, in nats a vector, with a paired 95% interval."""
        require_comparable(self, other)
        gaps = (self.per_document.log_likelihood - other.per_document.log_likelihood).to_numpy()
        return bootstrap(lambda at: gaps[at].mean(), len(gaps), self.seed)

    def versus(self, other: "VectorScores") -> dict[str, Any]:
        difference, *interval = self.against(other)
        return {"difference": difference, "interval": interval}


class GMVAERecipe(Recipe):
    model_class = GMVAE
    reading = MatrixReading
    groups = (GMVAEOptions, Conditioning, VectorGuideChoice)
    training = GMVAETraining

    def read(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> Vectors:
        return Vectors.read(path, **MatrixReading.pick(settings).model_dump())

    def build(self, settings: Mapping[str, Any], data: Vectors) -> tuple[GMVAE, nn.Module]:
        if "conditioning" in settings and not data.condition_dim:
            raise InputError("--conditioning needs a condition for each vector: pass --condition.")
        options = (
            GMVAEOptions.pick(settings).model_dump() | Conditioning.pick(settings).model_dump()
        )
        model = GMVAE(data.dim, condition_dim=data.condition_dim, **options)
        return model, self.new_guide(model, settings)

    def new_guide(self, model: GMVAE, settings: Mapping[str, Any]) -> nn.Module:
        choice = VectorGuideChoice.pick(settings)
        return build_guide(find_guide(choice.guide), model, choice.guide_options or {})

    def course(
        self,
        model: GMVAE,
        guide: Any,
        train: Any,
        valid: Any,
        options: Training,
        past: Past,
        objective: Any,
    ) -> Course:
        require_pair(guide, KL_NAMES)
        given = model.keep(train)
        source = given if valid is None else model.keep(valid)
        identity = {
            "validation": "held out" if valid is None else _identity(source, _FEW),
            "training": _identity(given, _FEW),
            # These read every row, and so find a NaN before any work is done.
            "whole validation": "held out" if valid is None else _identity(source),
            "whole training": _identity(given),
        }
        most = int(_HELD_OUT_SHARE * len(given)) if valid is None else len(source)
        chosen = source.spread(min(options.valid_size, most))
        held_out = source.rows(chosen) if len(chosen) else None
        left_out = chosen if valid is None else np.empty(0, dtype=int)
        basis = past.before
        # A trial may have started the weights from a few rows.
        outgrown = (
            basis.started_from and basis.is_outgrown(len(given)) and basis.is_trial("gmvae", 0)
        )
        if outgrown or not basis.started_from:
            basis = Completed(started_from=len(given))
        if (outgrown or not model.started) and not (options.freeze_model or past.resuming):
            with seeded(options.seed, torch.device("cpu")):
                start_pair(model, guide, given)
        few = given.rows(given.spread(3)).documents
        elbo = objective_for(model, guide, few, KL_NAMES, options, objective)
        feed = vector_feed(lambda: given, options.batch_size, left_out, held_out)
        stage = gmvae_stage(model, guide, elbo, feed, options, own_objective=objective is not None)
        data = {
            "documents": len(given) - len(left_out),
            "valid_documents": len(chosen),
            "skipped": 0,
            "identity": identity,
        }
        return Course([stage], data, basis=basis)

    def conditions(self, model: GMVAE, data: Any, scoring: Scoring) -> dict[str, Any]:
        return {"vectors": _identity(model.keep(data)), **estimator_conditions(scoring)}

    def evaluate(self, model: GMVAE, guide: Any, data: Any, scoring: Scoring) -> VectorScores:
        require_pair(guide, KL_NAMES)
        vectors = model.keep(data)
        conditions = self.conditions(model, vectors, scoring)
        processes.require_alike(lambda: {"the data": conditions["vectors"]})
        parts = vectors.parts(_SCORED_AT_ONCE)
        table = score_groups(model, guide, list(enumerate(parts)), KL_NAMES, scoring)
        table.insert(0, "row", range(len(table)))
        with evaluating(model, guide, scoring.seed):
            found = health(model, guide, map(model.collate, parts))
        return VectorScores(
            **summed(table, scoring, "vector", has_chain=False),
            **found._asdict(),
            _conditions=conditions,
            components=model.sizes.components,
        )


def _identity(vectors: Vectors, most: int | None = None) -> str:
    fingerprint = vectors.fingerprint(most)[:16]
    return f"{counted(len(vectors), 'vector')} with the fingerprint {fingerprint}"


RECIPE = GMVAERecipe()
