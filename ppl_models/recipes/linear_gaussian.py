"""Fitting and scoring guides on the linear-Gaussian model. It has no command."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from ppl_models.data.batch import unpadded_groups
from ppl_models.errors import InputError
from ppl_models.models.linear_gaussian import LinearGaussian
from ppl_models.recipes.comparable import estimator_conditions
from ppl_models.recipes.ht_hvae import KL_NAMES
from ppl_models.recipes.options import Scoring
from ppl_models.recipes.pair import objective_for, require_pair
from ppl_models.recipes.recipe import Course, Recipe
from ppl_models.recipes.scores import Scores, score_groups, summed
from ppl_models.train.completed import Past
from ppl_models.train.feed import Feed
from ppl_models.train.kl_weights import kl_weights_for
from ppl_models.train.optimiser import Pace
from ppl_models.train.options import LinearGaussianTraining, Training
from ppl_models.train.svi import SVIStage

_SCORED_AT_ONCE = 256
_NO_COMMAND = "The linear-Gaussian model reads no files. Use it from Python."


@dataclass(frozen=True)
class ExactScores(Scores):
    kl_global: float
    kl_local: float
    exact: float  # the sum of the true log p(x)


class LinearGaussianRecipe(Recipe):
    model_class = LinearGaussian
    training = LinearGaussianTraining

    def read(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> NoReturn:
        raise InputError(_NO_COMMAND)

    def build(self, settings: Mapping[str, Any], data: Any) -> NoReturn:
        raise InputError(_NO_COMMAND)

    def new_guide(self, model: Any, settings: Mapping[str, Any]) -> NoReturn:
        raise InputError(_NO_COMMAND)

    def course(
        self,
        model: LinearGaussian,
        guide: Any,
        train: Sequence[Tensor],
        valid: Sequence[Tensor] | None,
        options: Training,
        past: Past,
        objective: Any,
    ) -> Course:
        """Without `valid` there is no validation: more documents can always be drawn."""
        require_pair(guide, KL_NAMES)
        training, size = model.keep(train), options.batch_size
        held_out = [] if valid is None else model.keep(valid)[: options.valid_size]
        elbo = objective_for(model, guide, training, KL_NAMES, options, objective)
        feed = Feed(
            epoch=lambda seed: model.epoch(training, size, seed),
            valid=model.epoch(held_out, size, 0) if held_out else [],
            typical_tokens=size * sum(map(len, training)) / len(training),
        )
        weights = kl_weights_for(options, KL_NAMES, warming=KL_NAMES) if objective is None else None
        paces = dict.fromkeys(guide.parameters(), Pace(options.new_learning_rate))
        stage = SVIStage("guide", model, guide, elbo, feed, KL_NAMES, weights, paces, options)
        identity = {"training": _fingerprint(training), "validation": _fingerprint(held_out)}
        sizes = {"documents": len(training), "valid_documents": len(held_out), "skipped": 0}
        return Course([stage], {**sizes, "identity": identity})

    def conditions(self, model: LinearGaussian, data: Any, scoring: Scoring) -> dict[str, Any]:
        return {"documents": _fingerprint(model.keep(data)), **estimator_conditions(scoring)}

    def evaluate(
        self, model: LinearGaussian, guide: Any, data: Sequence[Tensor], scoring: Scoring
    ) -> ExactScores:
        require_pair(guide, KL_NAMES)
        documents = model.keep(data)
        rows = unpadded_groups([len(x) for x in documents], _SCORED_AT_ONCE)
        groups = [(group[0], [documents[row] for row in group]) for group in rows]
        table = score_groups(model, guide, groups, KL_NAMES, scoring)
        table = table.set_axis([row for group in rows for row in group]).sort_index()
        table["exact"] = model.log_likelihood(documents).numpy()
        conditions = self.conditions(model, documents, scoring)
        exact = float(table.exact.sum())
        return ExactScores(**summed(table, scoring), exact=exact, _conditions=conditions)


def _fingerprint(documents: Sequence[Tensor]) -> str:
    content = b"".join(x.detach().cpu().float().numpy().tobytes() for x in documents)
    return hashlib.sha256(content).hexdigest()[:16]


RECIPE = LinearGaussianRecipe()
