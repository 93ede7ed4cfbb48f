"""One recipe for each MODEL of the command. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from ppl_models.errors import InputError

if TYPE_CHECKING:
    from ppl_models.recipes.recipe import Recipe

MODELS = {
    "ht-hvae": "ht_hvae",
    "ht-vae": "ht_vae",
    "lm": "lm",
    "optimus": "optimus",
    "hvae": "hvae",
    "arae": "arae",
    "gmvae": "gmvae",
    "norbert": "norbert",
    "seq2seq": "seq2seq",
}
_ALL = MODELS | {"linear-gaussian": "linear_gaussian"}  # with those that have no command


def recipe_named(name: str | None) -> "Recipe":
    if name not in _ALL:
        raise InputError(f"The model must be one of this package's: {', '.join(_ALL)}.")
    return import_module(f"{__name__}.{_ALL[name]}").RECIPE


def recipe_for(model: object) -> "Recipe":
    return recipe_named(getattr(model, "kind", None))
