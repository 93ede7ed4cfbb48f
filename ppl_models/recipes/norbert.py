"""`train norbert`"""

from ppl_models.models.options import NoRBERTOptions
from ppl_models.recipes.imputer import ImputerRecipe
from ppl_models.regularize.norbert import NoRBERT
from ppl_models.train.options import ImputerTraining


class NoRBERTRecipe(ImputerRecipe):
    model_class = NoRBERT
    groups = (NoRBERTOptions,)
    training = ImputerTraining


RECIPE = NoRBERTRecipe()
