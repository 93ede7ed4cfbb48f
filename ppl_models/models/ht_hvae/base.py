"""HT-HVAE's parts, as each preset has them, and what guides and training scripts ask of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ppl_models.data.config import LengthConfig, Splitter
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.document import Document
from ppl_models.data.lengths import report_skips
from ppl_models.errors import InputError
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.terms import TEXT
from ppl_models.infer.traces import enumerating, run_sites
from ppl_models.models.ht_hvae.config import PAPER_ENCODER, HTHVAEConfig, HTHVAETrainConfig
from ppl_models.models.ht_hvae.covariates import CovariatePrior
from ppl_models.models.ht_hvae.planner import Planner, TopicPlanner
from ppl_models.models.ht_hvae.priors import (
    MarkovTransition,
    MixturePrior,
    StandardPrior,
    TitlePrior,
)
from ppl_models.models.ht_hvae.stages import plan_two_stages
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.settings import without_none
from ppl_models.text.batch import Batch
from ppl_models.text.config import DEFAULT_DECODER, EncoderConfig
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.decoders.held import HeldStates
from ppl_models.text.decoders.output_table import OutputTable, start_output_map
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.encoders.bag import Bag, BagEncoder
from ppl_models.text.encoders.choice import build_encoder
from ppl_models.text.encoders.hierarchical import Encoder
from ppl_models.text.encoders.start import start_as_bags
from ppl_models.text.encoders.words import ScratchWords
from ppl_models.text.lexicon import Lexicon
from ppl_models.text.likelihood import Tokens
from ppl_models.text.model import TitledModel, pretrained_lm
from ppl_models.text.pretrained import Source

_USUAL = HTHVAEConfig.model_construct()


class HTHVAEBase(TitledModel):
    """Everything of `HTHVAE` but its `forward`."""

    settings = ModelSettings(
        HTHVAEConfig, HTHVAETrainConfig, guide=EncoderConfig, default_guide="top-down"
    )
    kl_names: ClassVar = {"z_t": "kl_global", "z": "kl_local"}
    kl_shares: ClassVar = {"z_t": 0.55, "z": 0.45}
    code_site = "z_t"
    learned_options = ("covariate_values",)
    default_transition: ClassVar[type[nn.Module]] = MarkovTransition
    decoder: Decoder
    z_0: Tensor

    def __init__(
        self,
        decoder: Source = DEFAULT_DECODER,
        *,
        conditional: bool = False,
        global_prior: nn.Module | None = None,
        transition: nn.Module | None = None,
        preset: Literal["topics", "paper"] = _USUAL.preset,
        global_dim: int | None = None,
        local_dim: int = _USUAL.local_dim,
        plan_dim: int | None = None,
        clusters: int | None = None,
        covariates: Sequence[str] | None = None,
        splitter: Splitter | None = None,
        dropout: float = _USUAL.dropout,
        freeze_embeddings: bool = False,
        lora_rank: int | None = None,
    ) -> None:
        """
        Args:
            decoder: The hub name or folder of a causal model of transformers.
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
            splitter: Where sentences end: "sentencex", "punkt" or "lines".
            dropout: In the decoder, while it trains.
            freeze_embeddings: Do not train the decoder's token embeddings and output layer.
            lora_rank: Freeze the decoder, and train LoRA adapters of this rank in it.
        """
        sizes = HTHVAEConfig.of(
            decoder=decoder,
            preset=preset,
            global_dim=global_dim,
            local_dim=local_dim,
            plan_dim=plan_dim,
            clusters=clusters,
            covariates=covariates,
            splitter=splitter,
            dropout=dropout,
            freeze_embeddings=freeze_embeddings,
            lora_rank=lora_rank,
        )
        if sizes.clusters and (conditional or global_prior is not None):
            other = "a title" if conditional else "global_prior"
            raise InputError(f"clusters and {other} each set the prior of z_t. Give one of them.")
        if sizes.covariates and (sizes.clusters or global_prior is not None):
            other = "clusters" if sizes.clusters else "global_prior"
            raise InputError(f"covariates and {other} each set the prior of z_t. Give one of them.")
        if type(global_prior) is MixturePrior and not conditional:  # a run can build it again
            sizes = _with_mixture(sizes, global_prior)
        as_paper, lm = sizes.preset == "paper", pretrained_lm(sizes)
        super().__init__(Decoder(lm, sizes.plan_dim, topics=not as_paper), sizes, conditional)
        if as_paper and self.settings is HTHVAEBase.settings:
            self.settings = replace(self.settings, default_guide="mean-field")
        self.global_dim = self.code_dim = sizes.global_dim
        self.local_dim, vocabulary = sizes.local_dim, lm.vocabulary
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
        self._guides_encoders: WeakSet[Encoder] = WeakSet()  # which `count_likelihood` starts too

    @property
    def has_custom_parts(self) -> bool:
        plain = MixturePrior if self.options["clusters"] else StandardPrior
        prior: type = TitlePrior if self.conditional else plain
        prior = CovariatePrior if self.options["covariates"] else prior
        planner = Planner if self.decoder.topics is None else TopicPlanner
        own = (prior, self.default_transition, planner)
        return tuple(map(type, (self.global_prior, self.transition, self.planner))) != own

    def encoder_options(self, **options: Any) -> EncoderConfig:
        """With the preset's defaults for those that are not given."""
        paper = PAPER_ENCODER if self.options["preset"] == "paper" else {}
        return EncoderConfig.parse(paper | options)

    def make_encoder(
        self,
        *,
        look_ahead: bool = False,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
    ) -> Encoder:
        """A new encoder, for a guide to own.

        Args:
            look_ahead: Whether a sentence's features also know the rest of its document.
            encoder, encoder_width, encoder_layers: As for `EncoderGuide`.

        Returns:
            A module from a batch to the features of its sentences, [documents, sentences, width],
            and of its documents, [documents, width].

        Examples:
            >>> model.make_encoder(encoder_width=8)(batch).document.shape[1]
            8
        """
        given = {
            "encoder": encoder,
            "encoder_width": encoder_width,
            "encoder_layers": encoder_layers,
        }
        config = self.encoder_options(**without_none(given))
        size = (config.encoder_width, config.encoder_layers)
        words = None if (topics := self.decoder.topics) is None else topics.words
        made = build_encoder(config.encoder, self.decoder.vocabulary, *size, look_ahead, words)
        made = made.to(self.device)
        self._guides_encoders.add(made)
        if isinstance(made, BagEncoder) and topics is not None and not self.is_new:
            # A guide for a trained model starts from the words as that model knows them.
            made.words.start_from(Lexicon(topics.words.rows, topics.words.weight))
        return made

    @contextmanager
    def count_likelihood(self, corpus: Texts, *, bigrams: bool = False) -> Iterator[None]:
        """In this block, token counts score the site "tokens" in the decoder's place.

        This is the cheap first stage of `fit`, for a script of your own. It gives the latents a
        meaning, without which the decoder would learn to ignore them. The first time, it also
        starts the word vectors of the model and of its guides from the corpus.

        Args:
            corpus: The training texts, which are counted.
            bigrams: Count bigrams and repeats too. The latents then learn only what a decoder does
                not know already. That suits the plain ELBO, and without it they steer better.

        Examples:
            >>> svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 5e-3}), ppl.ELBO(rate=9))
            >>> with model.count_likelihood(corpus):
            ...     losses = [svi.step(batch) for batch in model.batches(corpus, size=32)]
        """
        kept = self.filter_by_length(corpus)
        report_skips(len(kept), ())
        if self.is_new:
            guides = (part for encoder in self._guides_encoders for part in encoder.modules())
            self.start_words([*self.modules(), *guides], kept, seed=0)
        with self.scored_by(self.count_decoder(kept, bigrams)):
            yield

    def count_decoder(self, kept: Corpus, bigrams: bool) -> CountDecoder:
        decoder, topics = self.decoder, self.decoder.topics
        to_output = decoder.get_submodule("planning.to_output")
        return CountDecoder(
            lambda counts: topics.words if topics else OutputTable(decoder.lm, to_output, counts),
            map(self.marked, kept),
            decoder.tokenizer.end,
            decoder.marker,
            bigrams,
        )

    def start_words(self, parts: Sequence[nn.Module], kept: Corpus, seed: int) -> None:
        """Start the word tables. With no topic head, also start the plan's term in the logits."""
        is_new = self.is_new
        self.start_word_tables(parts, kept, seed)
        if is_new and self.decoder.topics is None:
            lexicon = self.lexicon_of(kept, self.options["plan_dim"], seed)
            start_output_map(self.decoder, lexicon)
            start_as_bags(parts, lexicon)
            markers = sum(map(self.sentence_count, kept)) - len(kept) + 1
            self.decoder.start_marker(markers / (markers + sum(map(self.token_count, kept))))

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

    def has_stand_in(self, batch: Batch) -> bool:
        """Whether its own decoder scores the text, under one plan for each sentence."""
        sites = run_sites(enumerating(self), batch)
        likelihood = sites[TEXT]["fn"] if TEXT in sites else None
        return (
            type(likelihood) is Tokens
            and likelihood.decoder is self.decoder
            and likelihood.plans is not None
            and sites[TEXT]["value"] is batch.tokens
            and sites[TEXT]["mask"] is None
            and not depends_on_enumeration(sites[TEXT])
        )

    def stand_in(self, batch: Batch, latents: Mapping[str, Tensor]) -> HeldStates:
        return HeldStates(self, batch, latents)

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        is_fixed = job.config.freeze_model or job.resuming
        if isinstance(prior := self.global_prior, CovariatePrior) and not (
            is_fixed and prior.known
        ):
            self._learn_covariates(prior, chain(job.split.training, job.split.held_out))
        if self.decoder.topics is None and job.config.topic_steps == 0:  # as in the paper
            return super().training_plan(job)
        return plan_two_stages(job)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_guides_encoders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_guides_encoders": WeakSet()})  # a copy has no guides yet


def _with_mixture(sizes: HTHVAEConfig, prior: MixturePrior) -> HTHVAEConfig:
    clusters, dim = prior.loc.shape
    if dim != sizes.global_dim:
        raise InputError(f"The prior has {dim} dimensions, and global_dim is {sizes.global_dim}.")
    return sizes.model_copy(update={"clusters": clusters})
