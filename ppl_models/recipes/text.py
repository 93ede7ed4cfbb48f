"""The recipe that the models that write text share."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.infer.traces import Guide
from ppl_models.models.code_model import CodeModel
from ppl_models.models.options import EncoderOptions
from ppl_models.models.text_model import TextModel
from ppl_models.recipes.evaluation import Evaluation, conditions, evaluate
from ppl_models.recipes.guide_lookup import build_guide, find_guide
from ppl_models.recipes.held_out import describe_data, training_and_validation
from ppl_models.recipes.options import GuideChoice, Scoring
from ppl_models.recipes.pair import require_pair
from ppl_models.recipes.recipe import Course, Recipe
from ppl_models.recipes.text_stages import text_stages
from ppl_models.settings import Settings
from ppl_models.train.completed import Past
from ppl_models.train.options import Training


class TextRecipe(Recipe):
    """`kl_names` names the KL of each latent site. A model with none has no guide."""

    measures = "perplexity"

    def __init__(
        self,
        model_class: Any,
        options: type[Settings],
        kl_names: dict[str, str],
        choice: type[GuideChoice] = GuideChoice,
        training: type[Training] = Training,
    ) -> None:
        self.model_class, self.options, self.kl_names = model_class, options, kl_names
        self.choice, self.training = choice, training
        guide_groups: list[type[Settings]] = [choice, EncoderOptions] if kl_names else []
        self.groups = [options, *guide_groups]

    def build(
        self, settings: Mapping[str, Any], data: Corpus
    ) -> tuple[nn.Module, nn.Module | None]:
        titled = {} if issubclass(self.model_class, CodeModel) else {"conditional": data.has_titles}
        model = self.model_class(**titled, **self.options.pick(settings).model_dump())
        return model, self.new_guide(model, settings)

    def new_guide(self, model: TextModel, settings: Mapping[str, Any]) -> nn.Module | None:
        if not self.kl_names:
            return None
        choice = self.choice.pick(settings)
        # Only those that were set, since a user's guide need not take any.
        options = EncoderOptions.pick(settings).model_dump(exclude_unset=True)
        return build_guide(find_guide(choice.guide), model, options | (choice.guide_options or {}))

    def course(
        self,
        model: TextModel,
        guide: Any,
        train: Texts,
        valid: Texts | None,
        options: Training,
        past: Past,
        objective: Any,
    ) -> Course:
        require_pair(guide, self.kl_names)
        given, training, held_out = training_and_validation(model, train, valid, options.valid_size)
        if given.has_titles and not model.conditional:
            cause = (
                f"{model.kind} takes none"
                if isinstance(model, CodeModel)
                else "it was not built with conditional=True"
            )
            warnings.warn(f"The model ignores the titles: {cause}.", stacklevel=4)
        course = self.stages(model, guide, training, held_out, options, past, objective)
        data = describe_data(given, training, held_out, valid is None)
        return course._replace(data=data, columns=given.origin.columns)

    def stages(
        self,
        model: TextModel,
        guide: Any,
        training: Corpus,
        held_out: Corpus,
        options: Training,
        past: Past,
        objective: Any,
    ) -> Course:
        return text_stages(
            model, guide, training, held_out, self.kl_names, options, past, objective
        )

    def conditions(self, model: TextModel, data: Texts, scoring: Scoring) -> dict[str, Any]:
        return conditions(model, model.fitting(data), self.kl_names, scoring)

    def evaluate(
        self, model: TextModel, guide: Guide | None, data: Texts, scoring: Scoring
    ) -> Evaluation:
        require_pair(guide, self.kl_names)
        return evaluate(model, guide, data, self.kl_names, scoring)
