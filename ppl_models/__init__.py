"""Latent-variable models of text, as Pyro model/guide pairs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_models.data.corpus import Corpus as Corpus
    from ppl_models.data.vectors import Vectors as Vectors
    from ppl_models.distributions.chain import MarkovChain as MarkovChain
    from ppl_models.distributions.hidden_markov import HiddenMarkovChain as HiddenMarkovChain
    from ppl_models.distributions.padded import Padded as Padded
    from ppl_models.errors import InputError as InputError
    from ppl_models.infer.check.faults import GuideError as GuideError
    from ppl_models.infer.check.guide import check_guide as check_guide
    from ppl_models.infer.estimators import estimate as estimate
    from ppl_models.infer.from_pyro import from_pyro as from_pyro
    from ppl_models.infer.objectives import ELBO as ELBO
    from ppl_models.infer.objectives import IWAE as IWAE
    from ppl_models.infer.schedules import CyclicalSchedule as CyclicalSchedule
    from ppl_models.infer.schedules import LinearSchedule as LinearSchedule
    from ppl_models.models.baselines.arae import ARAE as ARAE
    from ppl_models.models.baselines.hvae import HVAE as HVAE
    from ppl_models.models.baselines.lm import LM as LM
    from ppl_models.models.baselines.optimus import Optimus as Optimus
    from ppl_models.models.gmvae.add_layer import Layer as Layer
    from ppl_models.models.gmvae.add_layer import add_layer as add_layer
    from ppl_models.models.gmvae.model import GMVAE as GMVAE
    from ppl_models.models.gmvae.objective import ComponentELBO as ComponentELBO
    from ppl_models.models.gmvae.record import record_states as record_states
    from ppl_models.models.ht_hvae.model import HTHVAE as HTHVAE
    from ppl_models.models.ht_hvae.model import HTVAE as HTVAE
    from ppl_models.models.ht_hvae.priors import MixturePrior as MixturePrior
    from ppl_models.models.linear_gaussian import LinearGaussian as LinearGaussian
    from ppl_models.models.norbert.bert import NoRBERT as NoRBERT
    from ppl_models.models.norbert.seq2seq import Seq2Seq as Seq2Seq
    from ppl_models.protocol import Model as Model
    from ppl_models.run.compare import compare as compare
    from ppl_models.run.config import ModelSettings as ModelSettings
    from ppl_models.run.embedder import Embedder as Embedder
    from ppl_models.run.fit import fit as fit
    from ppl_models.run.job import TrainingJob as TrainingJob
    from ppl_models.run.run import Run as Run
    from ppl_models.run.run import load as load
    from ppl_models.run.scores import LooseWarning as LooseWarning
    from ppl_models.settings import Settings as Settings
    from ppl_models.text.bleu import bleu as bleu
    from ppl_models.text.layers import GaussianHead as GaussianHead
    from ppl_models.text.vae import TextVAE as TextVAE
    from ppl_models.train.optimizer import ParamGroup as ParamGroup

# Each name is imported on first use, so that `ppl-models --help` does not wait for torch.
_MODULES = {
    "ARAE": "models.baselines.arae",
    "ComponentELBO": "models.gmvae.objective",
    "Corpus": "data.corpus",
    "CyclicalSchedule": "infer.schedules",
    "ELBO": "infer.objectives",
    "Embedder": "run.embedder",
    "GMVAE": "models.gmvae.model",
    "GaussianHead": "text.layers",
    "GuideError": "infer.check.faults",
    "HTHVAE": "models.ht_hvae.model",
    "HTVAE": "models.ht_hvae.model",
    "HVAE": "models.baselines.hvae",
    "HiddenMarkovChain": "distributions.hidden_markov",
    "IWAE": "infer.objectives",
    "InputError": "errors",
    "LM": "models.baselines.lm",
    "Layer": "models.gmvae.add_layer",
    "LinearGaussian": "models.linear_gaussian",
    "LinearSchedule": "infer.schedules",
    "LooseWarning": "run.scores",
    "MarkovChain": "distributions.chain",
    "MixturePrior": "models.ht_hvae.priors",
    "Model": "protocol",
    "ModelSettings": "run.config",
    "NoRBERT": "models.norbert.bert",
    "Optimus": "models.baselines.optimus",
    "Padded": "distributions.padded",
    "ParamGroup": "train.optimizer",
    "Run": "run.run",
    "Seq2Seq": "models.norbert.seq2seq",
    "Settings": "settings",
    "TextVAE": "text.vae",
    "TrainingJob": "run.job",
    "Vectors": "data.vectors",
    "add_layer": "models.gmvae.add_layer",
    "bleu": "text.bleu",
    "check_guide": "infer.check.guide",
    "compare": "run.compare",
    "estimate": "infer.estimators",
    "fit": "run.fit",
    "from_pyro": "infer.from_pyro",
    "load": "run.run",
    "record_states": "models.gmvae.record",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("analysis", "guides"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "analysis", "guides"]
