"""What every model of text shares: its data path, likelihood and writing."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ppl_models.data.batch import Batch, collate, marked, shuffled_groups
from ppl_models.data.corpus import Corpus, Texts, as_corpus, listed
from ppl_models.data.document import Document, normalise
from ppl_models.data.lengths import report_skipped
from ppl_models.data.options import Lengths
from ppl_models.distributions.tokens import Tokens
from ppl_models.errors import InputError, counted
from ppl_models.models.options import DecoderOptions, Splitting
from ppl_models.nets.causal_lm import CausalLM
from ppl_models.nets.counts import CountDecoder
from ppl_models.nets.decoding import Decoding
from ppl_models.nets.options import Sampling
from ppl_models.nets.writing import Plans, Script, write

Title = str | Sequence[str] | None


def pretrained_lm(options: DecoderOptions) -> CausalLM:
    lm = CausalLM(options.decoder, options.dropout)
    if options.lora_rank:
        lm.adapt(options.lora_rank)
    if options.freeze_embeddings:
        lm.embedding.requires_grad_(False)
        lm.head.requires_grad_(False)
    return lm


class TextModel(nn.Module):
    """`conditional` is None for a model that can take no titles."""

    kind: ClassVar[str]  # its MODEL on the command line

    def __init__(
        self, decoder: Decoding, options: Splitting, conditional: bool | None = None
    ) -> None:
        super().__init__()
        self.decoder = decoder
        decoder.tokenizer.chosen_splitter = options.splitter
        self._stand_in: CountDecoder | None = None
        self.conditional = bool(conditional)
        self.options: dict[str, Any] = options.model_dump()
        self.options |= {} if conditional is None else {"conditional": conditional}
        self.trained_on: set[int] = set()  # documents' digests
        self.last_trained_on: Sequence[Document] = ()

    @property
    def has_custom_parts(self) -> bool:
        """Whether building it from `options` would give another model."""
        return False

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    def batches(self, corpus: Texts, size: int = 8, *, seed: int = 0) -> Iterator[Batch]:
        """One shuffled epoch, in batches of similar length, on the model's device."""
        kept = self.keep(corpus)
        return (self.collate(group) for group in self.epoch(kept, size, seed))

    def keep(self, corpus: Texts, **lengths: Any) -> Corpus:
        """The documents as this model takes them. It warns of any that are split or left out.

        One that is too long for the decoder is split, or with `skip_long` left out. `min_tokens`
        and `max_tokens` leave out others. With `split_long`, one over `max_tokens` is split.
        """
        kept = self.fitting(corpus, Lengths.parse(lengths))
        report_skipped(kept)
        return kept

    def fitting(self, corpus: Texts, lengths: Lengths | None = None) -> Corpus:
        """The documents that fit the decoder and `lengths`. The others are in `skipped`."""
        corpus = as_corpus(corpus)
        if self.conditional and corpus and not corpus.has_titles:
            raise InputError(
                "This model is conditional on a title, and these documents have none. "
                "Read them with --title-field, or pass titles= to Corpus."
            )
        return self.decoder.tokenizer.fitting(corpus, titles=self.conditional, lengths=lengths)

    def epoch(self, kept: Corpus, size: int, seed: int) -> list[Corpus]:
        """The documents of each batch. They are the same for every model with this tokenizer."""
        lengths = self.decoder.tokenizer.token_counts(kept)
        return [kept._take(group) for group in shuffled_groups(lengths, size, seed)]

    def collate(self, documents: Any) -> Batch:
        """One batch of these texts or documents."""
        read = listed(documents, "texts")
        tokenizer = self.decoder.tokenizer
        if not (read and all(isinstance(each, Document) for each in read)):
            read = list(self.keep(read))
        elif any(each.text and tokenizer.overflows(each, self.conditional) for each in read):
            raise InputError(
                f"A text does not fit the decoder's {tokenizer.context:,} positions. "
                "model.keep(corpus) splits such texts."
            )
        return collate(read, tokenizer, self._marker, self.device)

    def sentence_count(self, document: Document) -> int:
        return len(self.decoder.tokenizer.encoding(document).token_breaks) + 1

    def marked(self, document: Document) -> np.ndarray:
        """The document's row of `batch.tokens`, without padding."""
        tokenizer = self.decoder.tokenizer
        return marked(tokenizer.encoding(document), self._marker, tokenizer.end)

    @contextmanager
    def scored_by(self, stand_in: CountDecoder) -> Iterator[None]:
        """In this block the site `tokens` has the stand-in's likelihood, not the decoder's."""
        self._stand_in = stand_in
        try:
            yield
        finally:
            self._stand_in = None

    def likelihood(self, batch: Batch, plans: Tensor | None = None) -> Tokens:
        # Noted here, and not in `fit`, so that a user's own training script is covered too.
        def note_training(_: Tensor) -> None:
            if any(weight.requires_grad for weight in self.parameters()):
                self.trained_on.update(document.digest for document in batch.documents)
                self.last_trained_on = batch.documents

        decoder = self._stand_in or self.decoder
        return Tokens(decoder, batch, plans, self._prompts(batch), note_training)

    @property
    def _marker(self) -> int | None:
        return self.decoder.marker if self.decoder.has_markers else None

    def _prompts(self, batch: Batch) -> list[np.ndarray]:
        return [self.decoder.tokenizer.prompt(each, self.conditional) for each in batch.documents]

    def blank_batch(self, n: int, title: Title) -> Batch:
        """`n` documents that have a title at most, and are yet to be written."""
        if n < 1:
            raise InputError(f"The number of texts must be 1 or more, not {n}.")
        if self.conditional and title is None:
            raise InputError("This model was trained with titles, so it needs one: pass --title.")
        if title is not None and not self.conditional:
            raise InputError(
                "This model takes no title. Train ht-hvae with --title-field for one that does."
            )
        titles = [title or ""] * n if title is None or isinstance(title, str) else list(title)
        if len(titles) != n:
            raise InputError(f"There are {counted(len(titles), 'title')} for {counted(n, 'text')}.")
        if not all(isinstance(title, str) for title in titles):
            raise InputError("Every title must be a string, if only an empty one.")
        blanks = {title: Document("", normalise(title)) for title in titles}
        return self.collate([blanks[title] for title in titles])

    def shifted(self, z_t: Tensor, shift: Tensor) -> Tensor:
        shift = self._latents("shift", shift, "1 or texts", z_t.shape[-1])
        if len(shift) not in (1, len(z_t)):
            raise InputError(f"shift is for {len(shift)} texts, and there are {len(z_t)}.")
        return z_t + shift

    def _latents(self, name: str, values: Tensor, rows: str, dim: int) -> Tensor:
        """A user's, as a [rows, dim] tensor on the model's device."""
        values = torch.atleast_2d(torch.as_tensor(values).to(next(self.decoder.parameters())))
        if values.shape[1:] != (dim,):
            raise InputError(f"{name} has shape [{rows}, {dim}], not {list(values.shape)}.")
        if not values.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity.")
        return values

    def _write(
        self,
        blank: Batch,
        plans: Callable[[list[int]], Plans] | None,
        sampling: Sampling,
        script: Script,
    ) -> list[str]:
        """A text for each document of `blank`, or the one sentence that the script asks for.

        `plans` gives the plans of some of its rows.
        """
        by_prompt = defaultdict(list)  # rows that are written together need no padding
        for row, prompt in enumerate(self._prompts(blank)):
            by_prompt[tuple(prompt.tolist())].append(row)
        written: dict[int, list[int]] = {}
        for ids, alike in by_prompt.items():
            prefix = torch.tensor(ids, dtype=torch.long, device=self.device)
            for at in range(0, len(alike), sampling.batch_size):
                rows = alike[at : at + sampling.batch_size]
                planned = None if plans is None else plans(rows)
                drawn = write(self.decoder, len(rows), planned, prefix, sampling, script)
                written.update(zip(rows, drawn, strict=True))
        tokenizer, marker = self.decoder.tokenizer, self.decoder.marker
        ends = (tokenizer.end, marker) if script.one_sentence else (tokenizer.end,)
        if cut := [len(tokens) for tokens in written.values() if tokens[-1] not in ends]:
            warnings.warn(
                f"{len(cut)} of {counted(len(blank), 'text')} had not ended at the limit of "
                f"{counted(max(cut), 'token')}.",
                stacklevel=2,
            )
        opening = [] if script.one_sentence else list(script.opening)
        texts = (opening + written[row] for row in range(len(blank)))
        return [tokenizer.decode([t for t in text if t != marker]).strip() for text in texts]
