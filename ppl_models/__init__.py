"""Latent-variable models of text, as Pyro model/guide pairs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_models.data.corpus import Corpus
    from ppl_models.distributions.chain import MarkovChain
    from ppl_models.distributions.padded import Padded
    from ppl_models.errors import InputError
    from ppl_models.infer.elbo import ELBO
    from ppl_models.models.ht_hvae import HTHVAE
    from ppl_models.models.ht_vae import HTVAE
    from ppl_models.models.lm import LM
    from ppl_models.runs.fitting import fit
    from ppl_models.runs.run import Run, load

__all__ = [
    "ELBO",
    "HTHVAE",
    "HTVAE",
    "LM",
    "Corpus",
    "InputError",
    "MarkovChain",
    "Padded",
    "Run",
    "fit",
    "load",
]

# Each name is imported on first use, so that `ppl-models --help` does not wait for torch.
_MODULES = {
    "Corpus": "data.corpus",
    "ELBO": "infer.elbo",
    "HTHVAE": "models.ht_hvae",
    "HTVAE": "models.ht_vae",
    "InputError": "errors",
    "LM": "models.lm",
    "MarkovChain": "distributions.chain",
    "Padded": "distributions.padded",
    "Run": "runs.run",
    "fit": "runs.fitting",
    "load": "runs.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
