"""Draw texts from a decoder, token by token, with a key/value cache."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ppl_models.errors import InputError
from ppl_models.nets.decoder import Decoder
from ppl_models.nets.options import Sampling

# Given a number of sentences, [rows, at least that many, plan_dim]. Earlier plans never change.
Plans = Callable[[int], Tensor]


@torch.no_grad()
def write(
    decoder: Decoder, rows: int, plans: Plans | None, prompt: Tensor, sampling: Sampling
) -> list[list[int]]:
    """The tokens and markers of `rows` texts. One that ended by itself ends in end-of-text."""
    room = decoder.lm.context - len(prompt) + 1
    if room < 1:
        raise InputError(f"The title fills the decoder's {decoder.lm.context:,} positions.")
    written: list[list[int]] = [[] for _ in range(rows)]
    active = torch.arange(rows, device=prompt.device)
    sentence = torch.zeros_like(active)
    new = prompt.expand(rows, -1)
    cache = None
    for _ in range(min(sampling.max_length, room)):
        plan = None if plans is None else plans(int(sentence.max()) + 1)[active, sentence]
        log_probs, cache = decoder.next_log_probs(new, plan, cache)
        drawn = draw(log_probs, sampling)
        for row, token in zip(active.tolist(), drawn.tolist(), strict=True):
            written[row].append(token)
        sentence += drawn == decoder.marker
        going = (drawn != decoder.tokenizer.end).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(active):
            cache.reorder_cache(going)
        active, sentence, new = active[going], sentence[going], drawn[going, None]
    return written


def draw(log_probs: Tensor, sampling: Sampling) -> Tensor:
    """[rows, choices] -> [rows], after temperature, then top-k, then top-p."""
    if sampling.temperature == 0:
        return log_probs.argmax(-1)
    scores = (log_probs - log_probs.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    return torch.multinomial(scores.softmax(-1), 1)[:, 0]
