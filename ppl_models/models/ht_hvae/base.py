"""HT-HVAE's priors and planner, as each preset and option has them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ppl_models.data.config import LengthConfig, Splitter
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.document import Document
from ppl_models.errors import InputError
from ppl_models.models.ht_hvae.config import HTHVAEConfig
from ppl_models.models.ht_hvae.covariates import CovariatePrior
from ppl_models.models.ht_hvae.planner import Planner, TopicPlanner
from ppl_models.models.ht_hvae.priors import (
    MarkovTransition,
    MixturePrior,
    StandardPrior,
    TitlePrior,
)
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.text.encoders.bag import Bag
from ppl_models.text.encoders.words import ScratchWords
from ppl_models.text.pretrained import Source
from ppl_models.text.vae import TextVAE

_USUAL = HTHVAEConfig.model_construct()


class HTHVAEBase(TextVAE):
    """Everything of `HTHVAE` but its `forward`."""

    settings = replace(TextVAE.settings, model=HTHVAEConfig, default_guide="iterative")
    kl_names: ClassVar = {"z_t": "kl_global", "z": "kl_local"}
    kl_shares: ClassVar = {"z_t": 0.55, "z": 0.45}
    code_site, step_site = "z_t", "z"
    learned_options = (*TextVAE.learned_options, "covariate_values")
    default_transition: ClassVar[type[nn.Module]] = MarkovTransition
    z_0: Tensor

    def __init__(
        self,
        decoder: Source | None = None,
        *,
        conditional: bool = False,
        global_prior: nn.Module | None = None,
        transition: nn.Module | None = None,
        preset: Literal["topics", "paper"] = _USUAL.preset,
        global_dim: int | None = None,
        local_dim: int = _USUAL.local_dim,
        plan_dim: int | None = None,
        plan_enters: Literal["logits", "everywhere"] | None = None,
        clusters: int | None = None,
        covariates: Sequence[str] | None = None,
        splitter: Splitter | None = None,
        dropout: float = _USUAL.dropout,
        freeze_embeddings: bool = False,
        lora_rank: int | None = None,
    ) -> None:
        """
        Args:
            decoder, plan_enters, splitter, dropout, freeze_embeddings, lora_rank: As for `TextVAE`.
            conditional: Whether a title steers the prior of z_t and the decoder.
            global_prior: A module from a batch to the distribution of z_t. It must not read the
                texts.
            transition: A module from z_{i-1} and z_t to the distribution of z_i.
            preset: "topics" gives the plan a direct say in the words. "paper" has the paper's
                networks.
            global_dim: The dimensions of z_t: 64, or 32 under "paper".
            local_dim: Those of each z_i.
            plan_dim: The width of a sentence's plan: 128, or 256 under "paper".
            clusters: Make p(z_t) a mixture of this many Gaussians.
            covariates: The names of fields, categorical or numeric, on which p(z_t) depends.
        """
        sizes = HTHVAEConfig.of(
            preset=preset,
            global_dim=global_dim,
            local_dim=local_dim,
            plan_dim=plan_dim,
            clusters=clusters,
            covariates=covariates,
        )
        if sizes.clusters and (conditional or global_prior is not None):
            other = "a title" if conditional else "global_prior"
            raise InputError(f"clusters and {other} each set the prior of z_t. Give one of them.")
        if sizes.covariates and (sizes.clusters or global_prior is not None):
            other = "clusters" if sizes.clusters else "global_prior"
            raise InputError(f"covariates and {other} each set the prior of z_t. Give one of them.")
        if type(global_prior) is MixturePrior and not conditional:  # a run can build it again
            sizes = _with_mixture(sizes, global_prior)
        super().__init__(
            decoder,
            plan_dim=sizes.plan_dim,
            conditional=conditional,
            preset=preset,
            plan_enters=plan_enters,
            splitter=splitter,
            dropout=dropout,
            freeze_embeddings=freeze_embeddings,
            lora_rank=lora_rank,
        )
        self.options = sizes.model_dump() | self.options
        as_paper, vocabulary = preset == "paper", self.decoder.vocabulary
        if as_paper and self.settings is HTHVAEBase.settings:
            self.settings = replace(self.settings, default_guide="mean-field")
        self.global_dim = self.code_dim = sizes.global_dim
        self.local_dim = self.step_dim = sizes.local_dim
        if global_prior is None and sizes.clusters:
            global_prior = MixturePrior(self.global_dim, sizes.clusters)
        if global_prior is None and conditional:
            reader = ScratchWords(vocabulary, 128, layers=2) if as_paper else Bag(vocabulary, 128)
            global_prior = TitlePrior(self.global_dim, reader)
        if transition is None:
            transition = type(self).default_transition(self.global_dim, self.local_dim)
        self.global_prior = StandardPrior(self.global_dim) if global_prior is None else global_prior
        if sizes.covariates:
            self.global_prior = CovariatePrior(self.global_dim, sizes.covariates, self.global_prior)
        self.transition = transition
        self.planner = (
            Planner(self.local_dim, sizes.plan_dim)
            if as_paper
            else TopicPlanner(self.global_dim, self.local_dim, sizes.plan_dim)
        )
        self.register_buffer("z_0", torch.zeros(self.local_dim), persistent=False)

    @property
    def has_custom_parts(self) -> bool:
        plain = MixturePrior if self.options["clusters"] else StandardPrior
        prior: type = TitlePrior if self.conditional else plain
        prior = CovariatePrior if self.options["covariates"] else prior
        planner = Planner if self.decoder.topics is None else TopicPlanner
        own = (prior, self.default_transition, planner)
        return tuple(map(type, (self.global_prior, self.transition, self.planner))) != own

    def filter_by_length(self, corpus: Texts, lengths: LengthConfig | None = None) -> Corpus:
        kept = super().filter_by_length(corpus, lengths)
        prior = self.global_prior
        # The first corpus that has the fields decides, for a script that does without `fit`.
        if isinstance(prior, CovariatePrior) and kept and not prior.known and kept[0].fields:
            self._learn_covariates(prior, kept)
        return kept

    def _learn_covariates(self, prior: CovariatePrior, documents: Iterable[Document]) -> None:
        prior.learn(documents, anew=self.is_new)
        self.options["covariate_values"] = prior.known

    def follow_stored(self, options: Mapping[str, Any], networks: Mapping[str, Path]) -> None:
        super().follow_stored(options, networks)
        if (stored := options.get("covariates")) != self.options["covariates"]:
            raise InputError(
                f"The stored model has covariates = {stored}, and the one given has "
                f"{self.options['covariates']}."
            )
        if isinstance(self.global_prior, CovariatePrior):
            self.global_prior.restore(options.get("covariate_values", {}))
            self.options["covariate_values"] = self.global_prior.known

    def given_fields(self) -> list[str]:
        prior = self.global_prior
        return [*prior.kinds] if isinstance(prior, CovariatePrior) else []

    def completed_fields(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        prior = self.global_prior
        return prior.completed(fields) if isinstance(prior, CovariatePrior) else fields

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        is_fixed = job.config.freeze_model or job.resuming
        if isinstance(prior := self.global_prior, CovariatePrior) and not (
            is_fixed and prior.known
        ):
            self._learn_covariates(prior, chain(job.split.training, job.split.held_out))
        return super().training_plan(job)


def _with_mixture(sizes: HTHVAEConfig, prior: MixturePrior) -> HTHVAEConfig:
    clusters, dim = prior.loc.shape
    if dim != sizes.global_dim:
        raise InputError(f"The prior has {dim} dimensions, and global_dim is {sizes.global_dim}.")
    return sizes.model_copy(update={"clusters": clusters})
