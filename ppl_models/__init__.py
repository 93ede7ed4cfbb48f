"""Latent-variable models of text, as Pyro model/guide pairs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_models.data.corpus import Corpus
    from ppl_models.data.vectors import Vectors
    from ppl_models.distributions.chain import MarkovChain
    from ppl_models.distributions.padded import Padded
    from ppl_models.errors import InputError
    from ppl_models.infer.check import check_guide
    from ppl_models.infer.components import ComponentELBO
    from ppl_models.infer.elbo import ELBO
    from ppl_models.infer.estimators import estimate
    from ppl_models.infer.faults import GuideError
    from ppl_models.infer.iwae import IWAE
    from ppl_models.infer.schedules import CyclicalSchedule, LinearSchedule
    from ppl_models.metrics.texygen import bleu
    from ppl_models.models.arae import ARAE
    from ppl_models.models.gmvae import GMVAE
    from ppl_models.models.ht_hvae import HTHVAE
    from ppl_models.models.ht_vae import HTVAE
    from ppl_models.models.hvae import HVAE
    from ppl_models.models.linear_gaussian import LinearGaussian
    from ppl_models.models.lm import LM
    from ppl_models.models.optimus import Optimus
    from ppl_models.models.priors import MixturePrior
    from ppl_models.nets.gaussian import GaussianHead
    from ppl_models.recipes.scores import LooseWarning
    from ppl_models.regularize.norbert import NoRBERT
    from ppl_models.regularize.record import record_states
    from ppl_models.regularize.seq2seq import Seq2Seq
    from ppl_models.runs.comparing import compare
    from ppl_models.runs.fitting import fit
    from ppl_models.runs.layers import Layer, add_layer
    from ppl_models.runs.run import Run, load

__all__ = [
    "ARAE",
    "ELBO",
    "GMVAE",
    "HTHVAE",
    "HTVAE",
    "HVAE",
    "IWAE",
    "LM",
    "ComponentELBO",
    "Corpus",
    "CyclicalSchedule",
    "GaussianHead",
    "GuideError",
    "InputError",
    "Layer",
    "LinearGaussian",
    "LinearSchedule",
    "LooseWarning",
    "MarkovChain",
    "MixturePrior",
    "NoRBERT",
    "Optimus",
    "Padded",
    "Run",
    "Seq2Seq",
    "Vectors",
    "add_layer",
    "bleu",
    "check_guide",
    "compare",
    "estimate",
    "fit",
    "load",
    "record_states",
]

# Each name is imported on first use, so that `ppl-models --help` does not wait for torch.
_MODULES = {
    "ARAE": "models.arae",
    "ComponentELBO": "infer.components",
    "Corpus": "data.corpus",
    "CyclicalSchedule": "infer.schedules",
    "ELBO": "infer.elbo",
    "GMVAE": "models.gmvae",
    "GaussianHead": "nets.gaussian",
    "GuideError": "infer.faults",
    "HTHVAE": "models.ht_hvae",
    "HTVAE": "models.ht_vae",
    "HVAE": "models.hvae",
    "IWAE": "infer.iwae",
    "InputError": "errors",
    "LM": "models.lm",
    "Layer": "runs.layers",
    "LinearGaussian": "models.linear_gaussian",
    "LinearSchedule": "infer.schedules",
    "LooseWarning": "recipes.scores",
    "MarkovChain": "distributions.chain",
    "MixturePrior": "models.priors",
    "NoRBERT": "regularize.norbert",
    "Optimus": "models.optimus",
    "Padded": "distributions.padded",
    "Run": "runs.run",
    "Seq2Seq": "regularize.seq2seq",
    "Vectors": "data.vectors",
    "add_layer": "runs.layers",
    "bleu": "metrics.texygen",
    "check_guide": "infer.check",
    "compare": "runs.comparing",
    "estimate": "infer.estimators",
    "fit": "runs.fitting",
    "load": "runs.run",
    "record_states": "regularize.record",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
