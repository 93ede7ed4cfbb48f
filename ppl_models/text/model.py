"""What every model of text shares: its data path, its likelihood, and the engine's protocol."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ppl_models.data.config import LengthConfig
from ppl_models.data.corpus import Corpus, Texts, as_corpus, listed
from ppl_models.data.document import Document
from ppl_models.data.lengths import report_skipped
from ppl_models.data.seen import trained_on
from ppl_models.errors import InputError
from ppl_models.infer.enumeration import draw_enumerated
from ppl_models.infer.mode import SelfRegistering, device_of
from ppl_models.infer.traces import run_sites, values_of
from ppl_models.protocol import require_guide
from ppl_models.run.codes import codes_of, inputs_of
from ppl_models.run.comparable import hashed
from ppl_models.run.config import GenerationConfig
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.run.storage import stored_networks, stored_sources
from ppl_models.seeding import seeded
from ppl_models.text.batch import Batch, collate, marked
from ppl_models.text.config import (
    DEFAULT_DECODER,
    MODERN_LEARNING_RATE,
    DecoderConfig,
    TokenizerConfig,
)
from ppl_models.text.decoders.base import TokenDecoder
from ppl_models.text.decoders.causal_lm import CausalLM
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.lexicon import Lexicon, WordTable, make_lexicon
from ppl_models.text.likelihood import Tokens
from ppl_models.text.pretrained import Source, load_description
from ppl_models.text.prior import GivenLatents, PlanSource, PriorPlans
from ppl_models.text.simulation import simulate
from ppl_models.text.stages import decoder_stage, may_start_from_data
from ppl_models.text.steering import Steering
from ppl_models.train.loader import shuffled_groups
from ppl_models.train.weights import joined


def usual_decoder(given: Source | None) -> Source:
    """The default for None. While a run loads, that is the run's own, whatever it was then."""
    return next(iter(stored_sources()), DEFAULT_DECODER) if given is None else given


def pretrained_lm(config: DecoderConfig) -> CausalLM:
    lm = CausalLM(config.decoder, config.dropout)
    if config.lora_rank:
        lm.adapt(config.lora_rank)
    if config.freeze_embeddings:
        lm.embedding.requires_grad_(False)
        lm.head.requires_grad_(False)
    return lm


class TextModel(SelfRegistering):
    """A subclass states the model in `forward`, with the observed site "tokens".

    Args:
        conditional: Whether it reads titles, or None for a model that never can.
    """

    kind: ClassVar[str]
    has_latents: ClassVar[bool] = True
    code_site: str | None = None  # the latent that steering moves, which Run calls z_t
    step_site: str | None = None  # that of the sentences, which Run calls z
    code_dim: int
    step_dim: int

    def __init__(
        self, decoder: TokenDecoder, config: TokenizerConfig, conditional: bool | None = None
    ) -> None:
        super().__init__()
        self.decoder, self.conditional = decoder, bool(conditional)
        self._stand_in: CountDecoder | None = None  # scores the tokens in the decoder's place
        decoder.tokenizer.chosen_splitter = config.splitter
        self.options: dict[str, Any] = config.model_dump()
        self.options |= {} if conditional is None else {"conditional": conditional}

    @property
    def device(self) -> torch.device:
        return device_of(self.decoder)

    def likelihood(self, batch: Batch, plans: Tensor | None = None) -> Tokens:
        """The distribution of the site "tokens", which runs the decoder only when it is scored.

        Args:
            batch: The documents.
            plans: [..., documents, sentences, plan_dim], from `planner`.
        """
        prompts = [self.decoder.tokenizer.prompt(d, self.conditional) for d in batch.documents]
        return Tokens(self._stand_in or self.decoder, batch, plans, prompts)

    @contextmanager
    def scored_by(self, stand_in: Any) -> Iterator[None]:
        """In this block, its `token_log_probs` score the site "tokens" in the decoder's place."""
        before, self._stand_in = self._stand_in, stand_in
        try:
            yield
        finally:
            self._stand_in = before

    @property
    def scores_by_counts(self) -> bool:
        """Whether token counts take the decoder's place just now, as in the first stage."""
        return isinstance(self._stand_in, CountDecoder)

    def batches(self, corpus: Texts, size: int = 8, *, seed: int = 0) -> Iterator[Batch]:
        """One shuffled epoch, for a training script of your own.

        Args:
            corpus: A corpus or strings.
            size: The documents in a batch, which are of similar length.
            seed: Decides the order. Give each epoch another.

        Returns:
            Batches on the model's device.

        Examples:
            >>> len(next(model.batches(corpus, size=2)))
            2
        """
        return map(self.collate, self.epoch(self.keep(corpus), size, seed))

    def keep(
        self,
        corpus: Texts,
        *,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        split_long: bool | None = None,
        skip_long: bool | None = None,
    ) -> Corpus:
        """The documents as this model takes them, with a warning of any that are split or skipped.

        Args:
            corpus: A corpus or strings.
            min_tokens, max_tokens: Skip documents with fewer or more tokens.
            split_long: Split those over `max_tokens` instead.
            skip_long: Skip a document that is too long for the decoder, instead of splitting it.

        Returns:
            A corpus, which lists the others in `skipped`.

        Examples:
            >>> len(model.keep(["A dog.", "A dog follows the old sailor."], min_tokens=5))
            1
        """
        report_skipped(
            kept := self.filter_by_length(
                corpus,
                LengthConfig.of(
                    min_tokens=min_tokens,
                    max_tokens=max_tokens,
                    split_long=split_long,
                    skip_long=skip_long,
                ),
            )
        )
        return kept

    def collate(self, documents: Any) -> Batch:
        """Make one batch.

        Args:
            documents: Strings, or documents that fit the decoder.

        Returns:
            A batch with `tokens`, `sentence_mask`, `sentences`, `titles` and `fields`.

        Examples:
            >>> model.collate(["The cat paints. A dog follows."]).sentences
            [['The cat paints.', 'A dog follows.']]
        """
        read, tokenizer = listed(documents, "texts"), self.decoder.tokenizer
        if not (read and all(isinstance(each, Document) for each in read)):
            read = list(self.keep(read))
        elif any(each.text and tokenizer.overflows(each, self.conditional) for each in read):
            raise InputError(
                f"A text does not fit the decoder's {tokenizer.context:,} positions. "
                "model.keep(corpus) splits such texts."
            )
        return collate(read, tokenizer, self._marker, self.device)

    def filter_by_length(self, corpus: Texts, lengths: LengthConfig | None = None) -> Corpus:
        corpus, tokenizer = as_corpus(corpus), self.decoder.tokenizer
        if self.conditional and corpus and not corpus.has_titles:
            raise InputError(
                "This model is conditional on a title, and these documents have none. "
                "Read them with --title-field, or pass titles= to Corpus."
            )
        kept = tokenizer.filter_by_length(corpus, titles=self.conditional, lengths=lengths)
        self.options["splitter"] = tokenizer.splitter  # the first corpus has decided it
        return kept

    def epoch(self, kept: Corpus, size: int, seed: int) -> list[Corpus]:
        """The documents of each batch. They are the same for every model with this tokenizer."""
        lengths = self.decoder.tokenizer.token_counts(kept)
        return [kept.take(group) for group in shuffled_groups(lengths, size, seed)]

    def token_count(self, document: Document) -> int:
        """Perplexity's N: the text's own tokens and one end-of-text. No markers or title."""
        return len(self.decoder.tokenizer.encoding(document).tokens) + 1

    def sentence_count(self, document: Document) -> int:
        return len(self.decoder.tokenizer.encoding(document).token_breaks) + 1

    def marked(self, document: Document) -> np.ndarray:
        """The document's row of `batch.tokens`, without padding."""
        tokenizer = self.decoder.tokenizer
        return marked(tokenizer.encoding(document), self._marker, tokenizer.end)

    @property
    def _marker(self) -> int | None:
        return self.decoder.marker if self.decoder.has_markers else None

    def training_defaults(self) -> Mapping[str, Any]:
        """Fine-tuning at the learning rate that suits GPT-2 undoes much of a modern decoder."""
        networks = (part for part in self.decoder.modules() if isinstance(part, CausalLM))
        is_modern = any(each.config.model_type != "gpt2" for each in networks)
        is_fine_tuned = is_modern and not self.options.get("lora_rank")
        return {"learning_rate": MODERN_LEARNING_RATE} if is_fine_tuned else {}

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        stage = decoder_stage(job)
        if may_start_from_data(job):
            self.start_word_tables(
                [*joined(self, job.guide).modules()], job.split.training, job.config.seed
            )
        return job.plan([stage])

    @property
    def is_new(self) -> bool:
        """Whether nothing has started or trained it. Weights start from the data only then."""
        return self.decoder.is_as_built and not trained_on(self)

    def start_word_tables(self, parts: Sequence[nn.Module], kept: Corpus, seed: int) -> None:
        """Give the corpus's common tokens a vector in each `WordTable` among `parts`.

        A model that is not new keeps the vectors that it has, and gains those that it lacks.
        """
        is_new = self.is_new
        tables = [e for e in parts if isinstance(e, WordTable) and (is_new or e.has_room)]
        if not tables:
            return
        lexicon = self.lexicon_of(kept, max(table.weight.shape[1] for table in tables), seed)
        for table in tables:
            if is_new and not table.is_started:
                table.start_from(lexicon)
            else:
                table.add_words(lexicon)

    def lexicon_of(self, kept: Corpus, width: int, seed: int) -> Lexicon:
        with seeded(seed, torch.device("cpu")):
            return make_lexicon(
                map(self.tokens_of, kept), len(kept), self.decoder.vocabulary, width
            )

    def tokens_of(self, document: Document) -> np.ndarray:
        """The tokens that it reads of a document."""
        tokens, title, *_ = self.decoder.tokenizer.encoding(document)
        return np.append(title, tokens) if self.conditional else tokens

    def more_scores(
        self, guide: Any, kept: Corpus, table: pd.DataFrame, seed: int
    ) -> dict[str, Any]:
        table.insert(3, "bytes", [len(each.text.encode()) for each in kept])
        absent = [name for name in ("kl_global", "kl_local") if name not in table]
        table[absent] = 0.0  # so that all models of text have the same figures
        size = int(table.bytes.sum())
        bits = -float(table.log_likelihood.sum()) / size / np.log(2).item()
        return {"bits_per_byte": bits, "bytes": size, **dict.fromkeys(absent, 0.0)}

    def comparison_conditions(self, kept: Corpus, config: Any) -> dict[str, Any]:
        encoding = self.decoder.tokenizer.encoding
        return {
            "tokens": hashed(*(encoding(document).tokens.tobytes() for document in kept)),
            "titles": self.conditional and hashed(*((d.title or "").encode() for d in kept)),
            "fields": ", ".join(sorted(self.given_fields())),
        }

    def given_fields(self) -> list[str]:
        """The names of the covariates, which its scores are conditional on."""
        return []

    def completed_fields(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a text that is to be generated: these fields, and a draw of each other covariate."""
        return fields

    def follow_stored(self, options: Mapping[str, Any], networks: Mapping[str, Path]) -> None:
        """End sentences and documents as the stored model did."""
        tokenizer, splitter = self.decoder.tokenizer, options["splitter"]
        if options.get("conditional", False) != self.conditional:  # no weight need show that
            raise InputError(
                f"The stored model has conditional = {options.get('conditional')}, and the one "
                f"given has {self.conditional}."
            )
        if splitter is not None and self.options["splitter"] not in (None, splitter):
            raise InputError(
                f"The stored model has splitter = {splitter}, and the one given has "
                f"{self.options['splitter']}."
            )
        tokenizer.chosen_splitter = self.options["splitter"] = splitter or self.options["splitter"]
        self.options |= self.decoder.follow_stored(options)
        with stored_networks(networks):
            _, stored = load_description(options["decoder"])
        if len(stored) == len(tokenizer.backend):
            tokenizer.take_boundaries_of(stored)
        elif options["decoder"] != self.options["decoder"]:
            raise InputError(
                f"The stored model has decoder = {options['decoder']}, and the one given has "
                f"{self.options['decoder']}. Build it with the stored one."
            )

    def generator_for(self, guide: Any, seed: int | None, config: GenerationConfig) -> Steering:
        return Steering(self, guide, seed, config)

    def simulate(self, documents: Sequence[Document]) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
        return simulate(self, documents)

    def plan_source(
        self,
        documents: Sequence[Document],
        given: GivenLatents,
        shift: Tensor | None,
        noise: int | None,
    ) -> PlanSource:
        """Where generation gets its plans from. See `PriorPlans`."""
        return PriorPlans(self, documents, given, shift, noise)

    def posterior_draw(self, guide: Any, batch: Batch) -> dict[str, Tensor]:
        """One value of every latent, in the model's order."""
        drawn = values_of(run_sites(require_guide(guide), batch))
        drawn |= draw_enumerated(self, batch, None, drawn)
        return {name: drawn[name] for name in run_sites(self, batch, given=drawn) if name in drawn}

    def posterior_codes(self, guide: Any, kept: Corpus) -> Tensor:
        """The posterior means of `code_site`, [documents, code_dim]."""
        codes = codes_of(self, guide, inputs_of(self, kept), seed=0)
        if codes.site != self.code_site:
            raise InputError(f'{type(self).__name__} samples no latent "{self.code_site}" to move.')
        return torch.from_numpy(codes.mean).to(next(self.decoder.parameters()))


def word_table_of(model: Any) -> WordTable | None:
    """The word vectors of the model's topic head, if it has one."""
    decoder = getattr(model, "decoder", None)
    return decoder.topics.words if isinstance(decoder, Decoder) and decoder.topics else None


class TitledModel(TextModel):
    """A model of text that can be conditional on a title."""

    @classmethod
    def options_from(cls, data: Corpus) -> dict[str, Any]:
        return {"conditional": True} if data.has_titles else {}
