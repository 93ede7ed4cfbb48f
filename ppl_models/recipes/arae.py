"""`train arae`"""

from typing import Any, NoReturn

from ppl_models import processes
from ppl_models.data.corpus import Corpus
from ppl_models.errors import InputError
from ppl_models.models.arae import ARAE
from ppl_models.models.options import ARAEOptions
from ppl_models.recipes.recipe import Course
from ppl_models.recipes.text import TextRecipe
from ppl_models.recipes.text_stages import text_feed
from ppl_models.train.adversarial import AdversarialStage
from ppl_models.train.completed import Past
from ppl_models.train.options import ARAETraining, Training


class ARAERecipe(TextRecipe):
    measures = "nothing"

    def stages(
        self,
        model: Any,
        guide: Any,
        training: Corpus,
        held_out: Corpus,
        options: Training,
        past: Past,
        objective: Any,
    ) -> Course:
        if objective is not None:
            raise InputError("ARAE is no Pyro program, so it takes no objective.")
        if processes.count() > 1:
            raise InputError("ARAE trains in one process alone.")
        feed = text_feed(model, training, held_out, options.batch_size)
        return Course([AdversarialStage(model, feed, training, options)], {})

    def evaluate(self, model: Any, guide: Any, data: Any, scoring: Any) -> NoReturn:
        raise InputError(
            "ARAE has no perplexity: its generator draws codes but gives them no density, and its "
            "encoder is no guide to weigh them by. Generate texts, and score those with bleu."
        )


RECIPE = ARAERecipe(ARAE, ARAEOptions, {}, training=ARAETraining)
