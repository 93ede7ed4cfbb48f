"""Optimus (Li et al., 2020): one latent for a whole text, over a pretrained decoder."""

from functools import partial
from typing import Any, ClassVar, Literal

import pyro
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from ppl_models.data.config import Splitter
from ppl_models.distributions.forms import as_normal
from ppl_models.infer.objectives import ELBO
from ppl_models.infer.terms import Draw, Terms
from ppl_models.models.baselines.code_vae import CodeVAE
from ppl_models.models.baselines.config import (
    OptimusConfig,
    OptimusEncoderConfig,
    OptimusTrainConfig,
)
from ppl_models.models.baselines.memory_decoder import MemoryDecoder
from ppl_models.models.baselines.optimus_stages import plan_optimus
from ppl_models.models.ht_hvae.priors import StandardPrior
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.text.batch import Batch
from ppl_models.text.model import pretrained_lm, usual_decoder
from ppl_models.text.pretrained import Source

_USUAL = OptimusConfig.model_construct()


class Optimus(CodeVAE):
    """p(x, z) = p(z) prod_j p(x_j | x_<j, z). Its guide is `DocumentGuide`.

    Args:
        decoder, splitter, dropout, freeze_embeddings, lora_rank: As for `HTHVAE`.
        global_dim: The dimensions of z.
        preset: There is only "paper".

    Examples:
        >>> ppl.Optimus("distilbert/distilgpt2").latent_dims
        {'z': 32}
    """

    kind = "optimus"
    settings = ModelSettings(
        OptimusConfig, OptimusTrainConfig, guide=OptimusEncoderConfig, default_guide="document"
    )
    kl_names: ClassVar = {"z": "kl_global"}
    code_site = "z"
    decoder: MemoryDecoder

    def __init__(
        self,
        decoder: Source | None = None,
        *,
        global_dim: int = _USUAL.global_dim,
        preset: Literal["paper"] = _USUAL.preset,
        splitter: Splitter | None = None,
        dropout: float = _USUAL.dropout,
        freeze_embeddings: bool = False,
        lora_rank: int | None = None,
    ) -> None:
        sizes = OptimusConfig.of(
            decoder=usual_decoder(decoder),
            global_dim=global_dim,
            preset=preset,
            splitter=splitter,
            dropout=dropout,
            freeze_embeddings=freeze_embeddings,
            lora_rank=lora_rank,
        )
        super().__init__(MemoryDecoder(pretrained_lm(sizes), sizes.global_dim), sizes)
        self.code_dim, self.latent_dims = sizes.global_dim, {"z": sizes.global_dim}
        self.prior = StandardPrior(sizes.global_dim)

    def forward(self, batch: Batch) -> None:
        with pyro.plate("documents", len(batch)):
            z = pyro.sample("z", self.prior(batch))
            plans = z.unsqueeze(-2)  # with no markers, a text has one plan
            pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        return plan_optimus(job, partial(self._objective, job.config))

    def _objective(self, config: OptimusTrainConfig, **particles: Any) -> ELBO | None:
        if not (config.guards_against_collapse and config.free_bits_each):
            return None
        free_bits = {site: config.free_bits(name) for site, name in self.kl_names.items()}
        return FlooredELBO(config.free_bits_each, 1.0, free_bits, **particles)


class FlooredELBO(ELBO):
    """Optimus's objective: a dimension's KL is pushed down only while it holds more than the floor.

    What it holds is log(prior's scale / guide's scale), which is its mean KL if the posteriors
    together fill the prior. A floor under each text's own KL would push on the large means alone.
    The posteriors would then never fill the prior, and the decoder would never see most of it.

    A KL that is not between Normals does not split by dimension. There the floors add up to one
    for the site.
    """

    def __init__(self, floor: float, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.floor = floor

    def _objective(self, model: Any, terms: Terms, draws: list[Draw]) -> Tensor:
        kl, first = dict(terms.kl), draws[0]
        for name, site in first.latents.items():
            pairs: Any = [
                [as_normal(s[name]["fn"], s[name]["value"]) for s in (d.guide, d.model)]
                for d in draws
            ]
            if list(first.latents) == list(first.guide) and all(
                each is not None for each in pairs[0]
            ):
                kl[name] = self._by_particle(self._floored(*pair) for pair in pairs).mean(0)
            else:
                kl[name] = kl[name].clamp(min=self.floor * site["fn"].event_shape.numel())
        return super()._objective(model, Terms(terms.reconstruction, kl), draws)

    def _floored(self, guide: Normal, prior: Normal) -> Tensor:
        kl, held = kl_divergence(guide, prior), (prior.scale / guide.scale).log()
        return kl.where(held > self.floor, kl.detach().clamp(min=self.floor)).sum(-1)
