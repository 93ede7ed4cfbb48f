"""`train lm`"""

from ppl_models.models.lm import LM
from ppl_models.models.options import DecoderOptions
from ppl_models.recipes.text import TextRecipe

RECIPE = TextRecipe(LM, DecoderOptions, kl_names={})
