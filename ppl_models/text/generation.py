"""Draw texts from a decoder, token by token, with a key/value cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex
import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopPLogitsWarper,
)

from ppl_models.errors import InputError
from ppl_models.run.config import GenerationConfig
from ppl_models.seeding import derive_seed, seeded
from ppl_models.text.decoders.base import TokenDecoder

_GUARDED_NGRAM = 4
# A token that is only part of a character decodes as U+FFFD, and may be the end of such a mark.
_CLOSING = regex.compile(r"[\p{Sentence_Terminal}\n\ufffd]\W*$")


@dataclass(frozen=True)
class Constraints:
    """What is fixed in the texts that are generated together."""

    opening: Sequence[int] = ()  # the tokens and markers that each begins with
    one_sentence: bool = False  # after the opening, stop where the sentence ends
    noise: int | None = None  # a seed: all texts share every random number, drawn from it


UNCONSTRAINED = Constraints()


@torch.no_grad()
def generate_tokens(
    decoder: TokenDecoder,
    rows: int,
    plans: Callable[[int], Tensor | None],
    prompt: Tensor,
    sampling: GenerationConfig,
    constraints: Constraints = UNCONSTRAINED,
) -> list[list[int]]:
    """The tokens and markers of `rows` texts, after any opening.

    One that ended by itself ends in end-of-text, or in a marker if one sentence was asked for.
    """
    guarded, against_repeats = sampling.is_guarded, _against_repeats(decoder, sampling)
    if sampling.guidance != 1 and not decoder.has_topic_head:
        raise InputError("guidance multiplies a topic head's term, and this model has none.")
    room = decoder.tokenizer.context - len(prompt) + 1 - len(constraints.opening)
    if room < 1:
        given = "opening" if constraints.opening else "title"
        raise InputError(
            f"The {given} fills the decoder's {decoder.tokenizer.context:,} positions."
        )
    generated: list[list[int]] = [[] for _ in range(rows)]
    active = torch.arange(rows, device=prompt.device)
    sentence = torch.zeros_like(active)
    new = prompt.expand(rows, -1)
    cache, said = None, prompt.new_zeros(rows, 0)  # the second has the opening too
    for at in range(-len(constraints.opening), min(sampling.max_length, room)):
        every = plans(int(sentence.max()) + 1)
        plan = None if every is None else sampling.guidance * every[active, sentence]
        log_probs, cache = decoder.next_log_probs(new, plan, cache, said if guarded else None)
        if at < 0:
            new = torch.full_like(new[:, :1], constraints.opening[at])
            said = torch.cat([said, new], 1)
            sentence += constraints.opening[at] == decoder.marker
            continue
        log_probs = against_repeats(said, log_probs)
        if guarded and decoder.has_markers:
            log_probs = _without_broken_sentences(decoder, new[:, -1], log_probs)
        noise = None if constraints.noise is None else derive_seed(constraints.noise, "token", at)
        drawn = draw(log_probs, sampling, noise)
        for row, token in zip(active.tolist(), drawn.tolist(), strict=True):
            generated[row].append(token)
        ends_sentence = drawn == decoder.marker
        sentence += ends_sentence
        stops = (drawn == decoder.tokenizer.end) | (ends_sentence & constraints.one_sentence)
        going = _closed_up(stops)
        if not len(going):
            break
        if len(going) < len(active):
            cache.reorder_cache(going)
        active, sentence, new = active[going], sentence[going], drawn[going, None]
        said = torch.cat([said[going], new], 1)
    return generated


def _against_repeats(
    decoder: TokenDecoder, sampling: GenerationConfig
) -> Callable[[Tensor, Tensor], Tensor]:
    """From each row's tokens so far and its log-probabilities, to those that it draws from."""
    processors, size = [], sampling.no_repeat_ngram_size
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if sampling.is_guarded and "no_repeat_ngram_size" not in sampling.model_fields_set:
        size = _GUARDED_NGRAM
    processors += [NoRepeatNGramLogitsProcessor(size)] if size else []

    def processed(said: Tensor, log_probs: Tensor) -> Tensor:
        if not (processors and said.numel()):
            return log_probs
        scores = LogitsProcessorList(processors)(said, log_probs)
        # A sentence may end however many have before it, unless it is still empty.
        is_free = said[:, -1:] != decoder.marker
        ends = slice(decoder.marker, None)
        scores[:, ends] = torch.where(is_free, log_probs[:, ends], scores[:, ends])
        return scores

    return processed


def _without_broken_sentences(decoder: TokenDecoder, last: Tensor, log_probs: Tensor) -> Tensor:
    """A decoder that is unsure where sentences end may end one only after a closing mark."""
    texts = (decoder.tokenizer.decode([t] * (t != decoder.marker)) for t in last.tolist())
    is_closed = last.new_tensor([bool(_CLOSING.search(text)) for text in texts]).bool()
    may_end = is_closed | (log_probs[:, decoder.marker] > math.log(0.5))
    log_probs[:, decoder.marker].masked_fill_(~may_end, -math.inf)
    return log_probs


def _closed_up(stops: Tensor) -> Tensor:
    """The rows that go on. The last take the places of those that stop, so that few move."""
    going = (~stops).nonzero()[:, 0]
    rows = torch.arange(len(going), device=stops.device)
    return rows.masked_scatter(stops[: len(going)], going[going >= len(going)])


def draw(log_probs: Tensor, sampling: GenerationConfig, noise: int | None = None) -> Tensor:
    """[rows, choices] -> [rows], after temperature, then top-k, top-p and min-p.

    With the seed `noise`, all rows share one Gumbel draw, so like rows make like choices.
    """
    if sampling.temperature == 0:
        return log_probs.argmax(-1)
    scores, size = log_probs, log_probs.shape[-1]
    choices = torch.arange(size, device=scores.device).expand_as(scores)
    if 0 < sampling.top_k < size:  # the others then take no work, and no random numbers
        scores, choices = scores.topk(sampling.top_k)
    scores = (scores - scores.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    if sampling.min_p:
        scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    if noise is None:
        return choices.gather(1, torch.multinomial(scores.softmax(-1), 1))[:, 0]
    with seeded(noise, scores.device):
        gumbel = -torch.empty_like(log_probs[0]).exponential_().clamp(min=1e-30).log()
    return choices.gather(1, (scores + gumbel[choices]).argmax(-1, keepdim=True))[:, 0]
