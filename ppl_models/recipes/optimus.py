"""`train optimus`"""

from ppl_models.models.optimus import Optimus
from ppl_models.models.options import OptimusOptions
from ppl_models.recipes.options import DocumentGuideChoice
from ppl_models.recipes.text import TextRecipe
from ppl_models.train.options import OptimusTraining

RECIPE = TextRecipe(
    Optimus, OptimusOptions, {"z": "kl_global"}, DocumentGuideChoice, OptimusTraining
)
