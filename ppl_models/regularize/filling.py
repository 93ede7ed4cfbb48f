"""Fill the masks in texts, from left to right, or have the model write the texts anew."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ppl_models.data.holes import HoleTokenizer
from ppl_models.data.masking import Span, is_word
from ppl_models.nets.options import Sampling
from ppl_models.nets.writing import draw
from ppl_models.regularize.imputer import Imputer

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
    def of(cls, text: str, hidden: Sequence[Span], tokenizer: HoleTokenizer) -> "Template":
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
    is_random = layer is not None and model.has_active_layer and layer.output != "mean"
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
    return lambda logits: _choose(logits.masked_fill(~allowed, -torch.inf), temperature)


def _choose(logits: Tensor, temperature: float | None) -> Tensor:
    return draw(logits, Sampling.parse({"temperature": temperature or 0, "top_k": 0}))
