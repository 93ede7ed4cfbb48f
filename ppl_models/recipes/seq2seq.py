"""`train seq2seq`"""

from collections.abc import Mapping
from typing import Any

from ppl_models.data.corpus import Corpus
from ppl_models.models.options import Seq2SeqOptions
from ppl_models.recipes.imputer import ImputerRecipe
from ppl_models.regularize.seq2seq import Seq2Seq
from ppl_models.train.options import Seq2SeqTraining


class Seq2SeqRecipe(ImputerRecipe):
    model_class = Seq2Seq
    groups = (Seq2SeqOptions,)
    training = Seq2SeqTraining

    def build(self, settings: Mapping[str, Any], data: Corpus) -> tuple[Seq2Seq, None]:
        return Seq2Seq(data, **self._options(settings)), None


RECIPE = Seq2SeqRecipe()
