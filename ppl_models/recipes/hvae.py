"""`train hvae`"""

from ppl_models.models.hvae import HVAE
from ppl_models.models.options import HVAEOptions
from ppl_models.recipes.options import DocumentGuideChoice
from ppl_models.recipes.text import TextRecipe
from ppl_models.train.options import HVAETraining

KL_NAMES = {"z_2": "kl_global", "z_1": "kl_local"}
RECIPE = TextRecipe(HVAE, HVAEOptions, KL_NAMES, DocumentGuideChoice, HVAETraining)
