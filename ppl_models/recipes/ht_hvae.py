"""`train ht-hvae`"""

from ppl_models.models.ht_hvae import HTHVAE
from ppl_models.models.options import LatentOptions
from ppl_models.recipes.text import TextRecipe

KL_NAMES = {"z_t": "kl_global", "z": "kl_local"}
RECIPE = TextRecipe(HTHVAE, LatentOptions, KL_NAMES)
