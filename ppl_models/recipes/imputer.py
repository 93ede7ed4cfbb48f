"""The recipe that NoRBERT and seq2seq share."""

from collections.abc import Mapping
from typing import Any

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.errors import InputError
from ppl_models.models.options import ImputerOptions
from ppl_models.recipes.held_out import describe_data, training_and_validation
from ppl_models.recipes.imputation_scores import ImputationScores, conditions, evaluate
from ppl_models.recipes.imputer_stages import imputer_stages
from ppl_models.recipes.options import HoleScoring
from ppl_models.recipes.recipe import Course, Recipe
from ppl_models.regularize.imputer import Imputer
from ppl_models.train.completed import Past
from ppl_models.train.options import ImputerTraining


class ImputerRecipe(Recipe):
    measures = "imputation"
    scoring = HoleScoring
    changeable = tuple(ImputerOptions.model_fields)

    def build(self, settings: Mapping[str, Any], data: Corpus) -> tuple[Imputer, None]:
        return self.model_class(**self._options(settings)), None

    def changed(self, model: Imputer, changes: Mapping[str, Any]) -> Imputer:
        return model.with_layer(**{"layer": model.options["layer"], **changes})

    def new_guide(self, model: Any, settings: Mapping[str, Any]) -> None:
        return None

    def course(
        self,
        model: Imputer,
        guide: Any,
        train: Texts,
        valid: Texts | None,
        options: ImputerTraining,
        past: Past,
        objective: Any,
    ) -> Course:
        if guide is not None or objective is not None:
            raise InputError(
                f"{model.kind} holds its GMVAE's guide and objective itself. Pass None."
            )
        given, training, held_out = training_and_validation(model, train, valid, options.valid_size)
        course = imputer_stages(model, training, held_out, options, past)
        data = describe_data(given, training, held_out, valid is None)
        return course._replace(data=data, columns=given.origin.columns)

    def conditions(self, model: Imputer, data: Texts, scoring: HoleScoring) -> dict[str, Any]:
        return conditions(model, model.fitting(data), scoring)

    def evaluate(
        self, model: Imputer, guide: Any, data: Texts, scoring: HoleScoring
    ) -> ImputationScores:
        return evaluate(model, data, scoring)

    def _options(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return self.model_class.settings.pick(settings).model_dump()
