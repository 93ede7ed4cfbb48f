"""`TextVAE`: all that a VAE over a pretrained decoder needs, but for its latents."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from ppl_models.data.config import Splitter
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.document import Document
from ppl_models.data.lengths import report_skips
from ppl_models.errors import InputError
from ppl_models.infer.enumeration import depends_on_enumeration
from ppl_models.infer.mode import evaluating
from ppl_models.infer.structure import Level, SiteDescription, structure_of
from ppl_models.infer.terms import TEXT
from ppl_models.infer.traces import enumerating, run_sites
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.settings import without_none
from ppl_models.text.batch import Batch, MissingField
from ppl_models.text.config import EncoderConfig, PlanConfig, TwoStageConfig
from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.decoders.held import HeldStates
from ppl_models.text.decoders.output_table import OutputTable, start_output_map
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.decoders.tilted import TiltedDecoder
from ppl_models.text.encoders.bag import BagEncoder
from ppl_models.text.encoders.choice import build_encoder
from ppl_models.text.encoders.hierarchical import Encoder
from ppl_models.text.encoders.start import start_as_bags
from ppl_models.text.lexicon import Lexicon
from ppl_models.text.likelihood import Tokens
from ppl_models.text.model import TitledModel, pretrained_lm, usual_decoder
from ppl_models.text.pretrained import Source
from ppl_models.text.prior import blank_of
from ppl_models.text.rare_words import from_embeddings, rare_tokens
from ppl_models.text.two_stages import plan_two_stages

_PAPER_ENCODER = {"encoder": "scratch", "encoder_width": 128}
_EXAMPLE_SENTENCES = (13, 1)  # the first is unlikely to be any other size of a latent
_LEAST_SPREAD, _SPREAD_DOCUMENTS = 0.25, 32  # of each number of a plan, under the prior


class TextVAE(TitledModel):
    """A base class for models of text. A subclass states its latents in `forward`.

    It ends `forward` with the site "tokens", whose `likelihood` takes a plan for each sentence. It
    then has the two stages of training, cheap annealing, generation, `embed` and saving.

    Attributes:
        code_site: The latent that `embed` gives and that steering moves. Unless a subclass sets it,
            it is the document's first.
        step_site: The latent that `decode` takes as `z`. Unless a subclass sets it, it is the
            first that has a vector for each sentence.
        code_dim, step_dim: Their sizes. A subclass whose `forward` reads a field sets all four.

    Examples:
        >>> class Plain(ppl.TextVAE):
        ...     def forward(self, batch):
        ...         prior = pyro.distributions.Normal(torch.zeros(8), 1.0).to_event(1)
        ...         with pyro.plate("documents", len(batch)):
        ...             plans = pyro.sample("z", prior).unsqueeze(-2)
        ...             pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)
        >>> plain = Plain("distilbert/distilgpt2", plan_dim=8)
        >>> ppl.Run(plain, ppl.guides.Amortized(plain)).embed(corpus[:2]).shape
        (2, 8)
    """

    kind = "text-vae"
    settings = ModelSettings(
        PlanConfig, TwoStageConfig, guide=EncoderConfig, default_guide="amortized"
    )
    learned_options: ClassVar[tuple[str, ...]] = ("plan_gain",)
    decoder: Decoder

    def __init__(
        self,
        decoder: Source | None = None,
        *,
        plan_dim: int | None = None,
        conditional: bool = False,
        preset: Literal["topics", "paper"] = "topics",
        plan_enters: Literal["logits", "everywhere"] | None = None,
        splitter: Splitter | None = None,
        dropout: float = 0.0,
        freeze_embeddings: bool = False,
        lora_rank: int | None = None,
    ) -> None:
        """
        Args:
            decoder: The hub name or folder of a causal model of transformers, by default
                HuggingFaceTB/SmolLM2-135M.
            plan_dim: The width of a sentence's plan, by default 128.
            conditional: Whether the decoder reads each document's title first.
            preset: "topics" gives the plan a term of its own in the logits. "paper" has only the
                HT-HVAE paper's networks.
            plan_enters: With "logits", that term is all, and one pass of the decoder serves any
                number of plans. With "everywhere", the default of "paper", the plan is also added
                to the decoder's inputs and last states.
            splitter: Where sentences end: "sentencex", "punkt" or "lines".
            dropout: In the decoder, while it trains.
            freeze_embeddings: Do not train the decoder's token embeddings and output layer.
            lora_rank: Freeze the decoder, and train LoRA adapters of this rank in it.
        """
        config = PlanConfig.of(
            decoder=usual_decoder(decoder),
            plan_dim=plan_dim,
            preset=preset,
            plan_enters=plan_enters,
            splitter=splitter,
            dropout=dropout,
            freeze_embeddings=freeze_embeddings,
            lora_rank=lora_rank,
        )
        super().__init__(_decoder(pretrained_lm(config), config), config, conditional)
        self._guides_encoders: WeakSet[Encoder] = WeakSet()  # which `count_likelihood` starts too

    def likelihood(self, batch: Batch, plans: Tensor | None = None) -> Tokens:
        """The distribution of the site "tokens", which runs the decoder only when it is scored.

        Args:
            batch: The documents.
            plans: They broadcast to [..., documents, sentences, plan_dim]. So a latent of the
                whole document takes `unsqueeze(-2)`.

        Examples:
            >>> plan = torch.zeros(model.options["plan_dim"])
            >>> model.likelihood(batch, plan).log_prob(batch.tokens).shape == (len(batch),)
            True
        """
        wanted = (*batch.sentence_mask.shape, self.options["plan_dim"])
        given = (1, 1, *([0] if plans is None else plans.shape))[-3:]
        if plans is None or given[2] != wanted[2] or given[1] not in (1, wanted[1]):
            raise InputError(
                f"The plans have the shape {None if plans is None else [*plans.shape]}, which does "
                f"not broadcast to [documents, sentences, plan_dim] = {[*wanted]}. A latent of the "
                "whole document takes unsqueeze(-2)."
            )
        if gain := self.options.get("plan_gain"):
            plans = gain * plans
        return super().likelihood(batch, plans.expand(torch.broadcast_shapes(plans.shape, wanted)))

    def example_batch(self) -> Batch:
        blank = Document("", "", self.completed_fields({}))
        return self.collate([blank_of(self, blank, count) for count in _EXAMPLE_SENTENCES])

    @cached_property
    def code_site(self) -> str | None:  # type: ignore[override]
        return self._first_latent("document", dimensions=2)

    @cached_property
    def step_site(self) -> str | None:  # type: ignore[override]
        return self._first_latent("step", dimensions=3)

    @cached_property
    def code_dim(self) -> int:  # type: ignore[override]
        return self._example_sites()[str(self.code_site)].shape[-1]

    @cached_property
    def step_dim(self) -> int:  # type: ignore[override]
        return self._example_sites()[str(self.step_site)].shape[-1]

    def _first_latent(self, level: Level, dimensions: int) -> str | None:
        try:
            sites = self._example_sites().items()
        except MissingField:
            return None
        wanted = ("latent", level, dimensions)
        return next((k for k, e in sites if (e.role, e.level, len(e.shape)) == wanted), None)

    def _example_sites(self) -> dict[str, SiteDescription]:
        with evaluating(self, None, 0):
            return structure_of(self, self.example_batch()).sites

    def encoder_options(self, **options: Any) -> EncoderConfig:
        """With the preset's defaults for those that are not given."""
        paper = _PAPER_ENCODER if self.options["preset"] == "paper" else {}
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
        return CountDecoder(
            lambda counts: topics.words if topics else _output_table(decoder, counts),
            map(self.marked, kept),
            decoder.tokenizer.end,
            decoder.marker,
            bigrams,
        )

    def start_words(self, parts: Sequence[nn.Module], kept: Corpus, seed: int) -> None:
        """Start the word tables. With no topic head, also start the plan's term in the logits."""
        is_new = self.is_new
        self.start_word_tables(parts, kept, seed)
        if is_new and self.decoder.topics is not None:
            self._start_gain(kept, seed)
        elif is_new:
            lexicon = self.lexicon_of(kept, self.options["plan_dim"], seed)
            start_output_map(self.decoder, lexicon)
            start_as_bags(parts, lexicon)
            markers = sum(map(self.sentence_count, kept)) - len(kept) + 1
            self.decoder.start_marker(markers / (markers + sum(map(self.token_count, kept))))

    def lexicon_of(self, kept: Corpus, width: int, seed: int) -> Lexicon:
        lexicon, embeddings = super().lexicon_of(kept, width, seed), self.decoder.lm.head.weight
        if self.decoder.topics is None:  # the paper's networks have no vector for each word
            return lexicon
        return from_embeddings(lexicon, embeddings, self.rare_in(kept))

    def rare_in(self, kept: Corpus) -> Tensor:
        return rare_tokens(map(self.tokens_of, kept), len(kept), self.decoder.vocabulary)

    @torch.no_grad()
    def _start_gain(self, kept: Corpus, seed: int) -> None:
        """A plan that hardly varies, as a Dirichlet's shares, would take far longer to matter."""
        self.options.pop("plan_gain", None)
        batch = self.collate([kept[at % len(kept)] for at in range(_SPREAD_DOCUMENTS)])
        with evaluating(self, None, seed):
            likelihood = run_sites(self, batch).get(TEXT, {}).get("fn")
        if isinstance(likelihood, Tokens) and likelihood.plans is not None:
            spread = likelihood.plans[..., 0, :].flatten(0, -2).var(0).mean().sqrt().item()
            if 0 < spread < _LEAST_SPREAD:
                self.options["plan_gain"] = round(_LEAST_SPREAD / spread, 2)

    def follow_stored(self, options: Mapping[str, Any], networks: Mapping[str, Path]) -> None:
        super().follow_stored(options, networks)
        self.options.pop("plan_gain", None)
        self.options |= {name: options[name] for name in ["plan_gain"] if name in options}
        if options["plan_enters"] != self.options["plan_enters"] and self.decoder.topics:
            self.options["plan_enters"], old = options["plan_enters"], self.decoder
            with torch.device(self.device):
                self.decoder = _decoder(old.lm, PlanConfig.pick(self.options))
            self.decoder.tokenizer = old.tokenizer
            # A guide that has been built already reads these very vectors.
            self.decoder.set_submodule("topics.words", old.get_submodule("topics.words"))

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
        if self.decoder.topics is None and job.config.topic_steps == 0:  # as in the paper
            return super().training_plan(job)
        return plan_two_stages(job)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_guides_encoders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_guides_encoders": WeakSet()})  # a copy has no guides yet


def _output_table(decoder: Decoder, counts: np.ndarray) -> OutputTable:
    return OutputTable(decoder.lm, decoder.get_submodule("planning.to_output"), counts)


def _decoder(lm: CausalLM, config: PlanConfig) -> Decoder:
    if config.plan_enters == "logits":
        return TiltedDecoder(lm, config.plan_dim)
    return Decoder(lm, config.plan_dim, topics=config.preset != "paper")
