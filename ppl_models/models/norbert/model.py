"""What NoRBERT and seq2seq offer the engine: their stages, their scores, and filling masks."""

from collections.abc import Callable
from typing import Any

from ppl_models.data.corpus import Texts
from ppl_models.errors import InputError
from ppl_models.models.norbert.config import ImputeConfig, MaskEvalConfig
from ppl_models.models.norbert.filling import Imputation, impute
from ppl_models.models.norbert.imputer import Imputer
from ppl_models.models.norbert.scores import ImputationScores, score_imputation
from ppl_models.models.norbert.stages import plan_imputer
from ppl_models.run.job import TrainingJob, TrainingPlan


class ImputerModel(Imputer):
    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        if job.guide is not None or job.objective is not None:
            raise InputError(
                f"{self.kind} holds its GMVAE's guide and objective itself. Pass None."
            )
        return plan_imputer(job)

    def evaluate_otherwise(self, data: Texts, config: MaskEvalConfig) -> ImputationScores:
        return score_imputation(self, data, config)

    def run_method(self, name: str, guide: None) -> Callable[..., Any] | None:
        methods: dict[str, Callable[..., Any]] = {
            "impute": self._impute,
            "log_density": self.log_density,
            "components": self.layer_and_inputs,
        }
        return methods.get(name)

    def _impute(self, texts: Texts, **options: object) -> list[Imputation]:
        return impute(self, texts, ImputeConfig.of(**options))
