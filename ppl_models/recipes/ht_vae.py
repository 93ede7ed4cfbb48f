"""`train ht-vae`"""

from ppl_models.models.ht_vae import HTVAE
from ppl_models.models.options import LatentOptions
from ppl_models.recipes.ht_hvae import KL_NAMES
from ppl_models.recipes.text import TextRecipe

RECIPE = TextRecipe(HTVAE, LatentOptions, KL_NAMES)
