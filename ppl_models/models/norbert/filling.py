"""Fill the masks in texts, from left to right, or have the model generate the texts anew."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ppl_models.data.corpus import Texts, as_corpus
from ppl_models.data.document import Document
from ppl_models.data.joining import joined_text
from ppl_models.data.lengths import report_skipped
from ppl_models.errors import InputError
from ppl_models.infer.mode import in_mode
from ppl_models.models.norbert.batch import MaskingTokenizer
from ppl_models.models.norbert.config import ImputeConfig
from ppl_models.models.norbert.imputer import Imputer
from ppl_models.models.norbert.masking import Span, choose_words, is_word
from ppl_models.progress import progress_bar
from ppl_models.run.config import GenerationConfig
from ppl_models.seeding import derive_seed, seeded
from ppl_models.text.generation import draw

MASK = "[MASK]"
_TYPED_MASK = re.compile(r"\[mask\]|<mask>", re.IGNORECASE)
_DRAWS = 8  # of a stochastic layer, over which a probability is averaged


@dataclass
class Template:
    """The text around the masks, and the words that have been chosen for them so far."""

    pieces: list[str]
    tokens: list[int]
    places: list[int]  # of the masks among the tokens
    is_word: list[bool]  # for each mask; otherwise it stands for punctuation
    words: list[str] = field(default_factory=list)
    alternatives: list[list[tuple[str, float]]] = field(default_factory=list)

    @classmethod
    def of(cls, text: str, hidden: Sequence[Span], tokenizer: MaskingTokenizer) -> "Template":
        """The masks are those typed in the text, and the `hidden` words outside them."""
        typed = [found.span() for found in _TYPED_MASK.finditer(text)]
        others = [(a, b) for a, b in hidden if all(b <= c or a >= d for c, d in typed)]
        kinds = {(a, b): is_word(text[a:b]) for a, b in others}
        # A word that touched another would fuse with it.
        kinds |= {(a, b): not any(map(_fuses, text[a - 1 : a] + text[b : b + 1])) for a, b in typed}
        spans = sorted(kinds)
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        pieces = [text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        tokens, places = [], []
        # The space before a mask belongs to the token that fills it.
        for ids in tokenizer.encode([piece.rstrip(" ") for piece in pieces]).input_ids:
            tokens += [*ids, tokenizer.mask]
            places.append(len(tokens) - 1)
        return cls(pieces, tokens[:-1], places[:-1], [kinds[span] for span in spans])

    def joined(self, words: Sequence[str]) -> str:
        return "".join(a + b for a, b in zip(self.pieces, [*words, ""], strict=True))


@torch.no_grad()
def fill(
    model: Imputer, templates: Sequence[Template], temperature: float | None, top: int
) -> None:
    """Choose each template's words: drawn at this temperature, or with None the most likely."""
    tokenizer, layer = model.tokenizer, model.layer
    is_random = layer is not None and model.has_active_layer and layer.output in ("sample", "noisy")
    draws = _DRAWS if is_random and temperature is None else 1
    while open_ones := [each for each in templates if len(each.words) < len(each.places)]:
        inputs, mask = tokenizer.framed([each.tokens for each in open_ones], model.device)
        at = [len(tokenizer.before) + each.places[len(each.words)] for each in open_ones]
        spaced = [int(each.pieces[len(each.words)].endswith(" ")) for each in open_ones]
        wants_word = torch.tensor([[each.is_word[len(each.words)]] for each in open_ones])
        allowed = tokenizer.whole_words[spaced] & (tokenizer.are_words == wants_word)
        # A small vocabulary may have no token of that kind.
        allowed = torch.where(allowed.any(1, True), allowed, tokenizer.whole_words[spaced])
        allowed = allowed.to(model.device)
        p = allowed.new_zeros(allowed.shape, dtype=torch.float)
        for _ in range(draws):
            states = model.network(inputs, mask, inputs)[range(len(at)), at]
            logits = model.network.head(states)[:, : allowed.shape[1]]
            p += logits.masked_fill(~allowed, -torch.inf).softmax(-1) / draws
        chosen = _choose(p.log(), temperature).tolist()
        best = p.topk(min(top, p.shape[1]))
        for each, token, tokens, shares in zip(
            open_ones, chosen, best.indices.tolist(), best.values.tolist(), strict=True
        ):
            each.tokens[each.places[len(each.words)]] = token
            each.words.append(tokenizer.words[token])
            each.alternatives.append(
                [
                    (tokenizer.words[t], share)
                    for t, share in zip(tokens, shares, strict=True)
                    if share
                ]
            )


@torch.no_grad()
def rewrite(
    model: Imputer, inputs: Tensor, mask: Tensor, temperature: float | None = None
) -> list[list[int]]:
    """The tokens that the model gives for each whole row, as in the paper's tables."""
    return model.network.rewrite(inputs, mask, _chooser(model, temperature))


def _fuses(character: str) -> bool:
    """Not in Chinese or Japanese, whose wide characters need no space between words."""
    return character.isalnum() and unicodedata.east_asian_width(character) != "W"


def _chooser(model: Imputer, temperature: float | None) -> Callable[[Tensor], Tensor]:
    allowed = torch.zeros(len(model.network.head.weight), dtype=torch.bool, device=model.device)
    allowed[model.tokenizer.ordinary] = True
    if not model.tokenizer.before:  # a decoder says where its text ends
        allowed[model.tokenizer.after] = True
    if model.unknown_share:
        allowed[model.tokenizer.backend.unk_token_id] = True
    return lambda logits: _choose(logits.masked_fill(~allowed, -torch.inf), temperature)


def _choose(logits: Tensor, temperature: float | None) -> Tensor:
    return draw(logits, GenerationConfig.parse({"temperature": temperature or 0, "top_k": 0}))


_AT_ONCE = 32


@dataclass(frozen=True)
class Imputation:
    """A text with its masks filled.

    Attributes:
        row: The place of the document in its source.
        template: The document with its masks.
        alternatives: For each mask, the `top` words and their probabilities, given the words that
            were chosen to its left.
    """

    row: int
    template: str
    text: str
    alternatives: list[list[tuple[str, float]]]


def impute(model: Imputer, texts: Texts, options: ImputeConfig) -> list[Imputation]:
    report_skipped(corpus := as_corpus(texts))
    documents, samples = list(corpus), options.samples or 1
    pairs = [
        (document.row, _template(model, document, options, sample))
        for document in documents
        for sample in range(samples)
    ]
    if not (options.masking or options.rewrite or any(each.places for _, each in pairs)):
        raise InputError(f"No text has a {MASK}. Write some, or choose a masking, such as b1.")
    temperature = None if options.samples is None else options.temperature
    order = sorted(range(len(pairs)), key=lambda index: len(pairs[index][1].tokens))
    written: dict[int, str] = {}
    with (
        in_mode(model, training=False),
        model.giving(options.output),
        seeded(options.seed, model.device),
        progress_bar(
            total=len(pairs), desc="filling", unit="text", disable=not options.progress
        ) as bar,
    ):
        for at in range(0, len(order), _AT_ONCE):
            indices = order[at : at + _AT_ONCE]
            templates = [pairs[index][1] for index in indices]
            if options.rewrite:
                rows = [each.tokens for each in templates]
                inputs, mask = model.tokenizer.framed(rows, model.device)
                rows = rewrite(model, inputs, mask, temperature)
                new = [model.tokenizer.decode(row) for row in rows]
            else:
                fill(model, templates, temperature, options.top)
                new = [each.joined(each.words) for each in templates]
            written.update(zip(indices, new, strict=True))
            bar.update(len(indices))
    filled = [
        Imputation(row, each.joined([MASK] * len(each.places)), written[index], each.alternatives)
        for index, (row, each) in enumerate(pairs)
    ]
    return [
        _joined([documents[at] for at in own], [filled[at * samples + sample] for at in own])
        for own in corpus.sources.places
        for sample in range(samples)
    ]


def _joined(pieces: Sequence[Document], filled: Sequence[Imputation]) -> Imputation:
    return Imputation(
        filled[0].row,
        joined_text(pieces, (each.template for each in filled)),
        joined_text(pieces, (each.text for each in filled)),
        [words for each in filled for words in each.alternatives],
    )


def _template(model: Imputer, document: Document, options: ImputeConfig, sample: int) -> Template:
    if not model.tokenizer.is_huge(document.text):
        seed = derive_seed(options.seed, sample) if sample else options.seed
        hidden = choose_words(document.text, options.masking, seed) if options.masking else []
        template = Template.of(document.text, hidden, model.tokenizer)
        if len(template.tokens) <= model.tokenizer.room:
            return template
    raise InputError(
        f"The text in row {document.row} has more than the model's {model.tokenizer.room:,} "
        "tokens. Split it, or leave it out."
    )
