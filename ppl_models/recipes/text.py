"""The recipe that the models over a pretrained decoder share."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.infer.traces import Guide
from ppl_models.models.options import DecoderOptions, EncoderOptions
from ppl_models.models.text_model import TextModel
from ppl_models.recipes.evaluation import Evaluation, evaluate
from ppl_models.recipes.guide_lookup import build_guide, find_guide
from ppl_models.recipes.held_out import describe_data, training_and_validation
from ppl_models.recipes.options import GuideChoice, Scoring
from ppl_models.recipes.pair import require_pair
from ppl_models.recipes.recipe import Course, Recipe
from ppl_models.recipes.text_stages import text_stages
from ppl_models.settings import Settings
from ppl_models.train.options import Training


class TextRecipe(Recipe):
    """`kl_names` names the KL of each latent site. A model with none has no guide."""

    measures = "perplexity"

    def __init__(
        self, model_class: Any, options: type[DecoderOptions], kl_names: dict[str, str]
    ) -> None:
        self.model_class, self.options, self.kl_names = model_class, options, kl_names
        guide_groups: list[type[Settings]] = [GuideChoice, EncoderOptions] if kl_names else []
        self.groups = [options, *guide_groups]

    def build(
        self, settings: Mapping[str, Any], data: Corpus
    ) -> tuple[nn.Module, nn.Module | None]:
        model = self.model_class(
            conditional=data.has_titles, **self.options.pick(settings).model_dump()
        )
        return model, self.new_guide(model, settings)

    def new_guide(self, model: TextModel, settings: Mapping[str, Any]) -> nn.Module | None:
        if not self.kl_names:
            return None
        choice = GuideChoice.pick(settings)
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
        resuming: bool,
        objective: Any,
    ) -> Course:
        require_pair(guide, self.kl_names)
        given, training, held_out = training_and_validation(model, train, valid, options.valid_size)
        if given.has_titles and not model.conditional:
            warnings.warn(
                "The model ignores the titles: it was not built with conditional=True.",
                stacklevel=4,
            )
        stages = text_stages(
            model, guide, training, held_out, self.kl_names, options, resuming, objective
        )
        return Course(stages, describe_data(given, training, held_out, valid is None))

    def evaluate(
        self, model: TextModel, guide: Guide | None, data: Texts, scoring: Scoring
    ) -> Evaluation:
        require_pair(guide, self.kl_names)
        return evaluate(model, guide, data, self.kl_names, scoring)
