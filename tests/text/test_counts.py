from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_models.infer.precision import sampling_gradients
from ppl_models.text.batch import pad
from ppl_models.text.decoders.base import Given
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.lexicon import WordTable

END, MARKER = 0, 6
texts = st.lists(st.integers(1, MARKER), max_size=12).map(lambda body: [*body, END])


def written_out(corpus, table, text, plans, context):
    """Each token's log-probability, from a whole distribution that is normalised by its sum."""
    stream = [END, *(token for each in corpus for token in each)]
    pairs = Counter((a, b) for a, b in pairwise(stream) if b != MARKER)
    words = [token for token in stream[1:] if token != MARKER]
    unigram = np.bincount(words, minlength=MARKER) + 0.1
    marker = (stream.count(MARKER) + 1) / (len(stream) + 1)
    for at, token in enumerate(text):
        counts = np.array([pairs[[END, *text][at], word] for word in range(MARKER)])
        bigram = context * (counts - 1.5).clip(0) / (1.001 * max(counts.sum(), 1))
        base = bigram + (1 - bigram.sum()) * unigram / unigram.sum()
        tilted = base * (table @ plans[text[:at].count(MARKER)]).exp().numpy()
        word = tilted / tilted.sum()
        if context and (earlier := [each for each in text[:at] if each != MARKER]):
            share = 0.2 * len(earlier) / (len(earlier) + 20)
            cache = np.bincount(earlier, minlength=MARKER) / len(earlier)
            word = (1 - share) * word + share * cache
        yield np.log(marker if token == MARKER else (1 - marker) * word[token])


@given(
    corpus=st.lists(texts, min_size=1, max_size=8),
    scored=st.lists(texts, min_size=1, max_size=3),
    context=st.booleans(),
)
@torch.no_grad()
def test_matches_the_distribution_written_out(corpus, scored, context):
    words = WordTable(MARKER, 3, scale=2.0)
    words.rows.copy_(torch.tensor([1, 0, 2, 3, 0, 4]))  # two rare tokens share a row
    plans = torch.randn(len(scored), 13, 3)
    decoder, given = CountDecoder(lambda _: words, corpus, END, MARKER, context), Given(None, None)
    got = decoder.token_log_probs(pad(scored, "cpu")[0], plans, given)
    for row, text in enumerate(scored):
        wanted = list(written_out(corpus, words.weight[words.rows], text, plans[row], context))
        wanted += [0] * (got.shape[1] - len(text))
        assert got[row].tolist() == pytest.approx(wanted, abs=1e-3)


def test_a_sampled_normaliser_is_near_the_exact_one():
    size, random = 9000, np.random.default_rng(0)
    corpus = [np.append(random.zipf(1.1, 300) % (size - 1) + 1, END) for _ in range(200)]
    words, plans = WordTable(size, 4, scale=1.0), torch.randn(4, 1, 4, requires_grad=True)
    decoder = CountDecoder(lambda _: words, corpus, END, size, True)
    tokens = pad(corpus[:4], "cpu")[0]
    with torch.no_grad():
        exact = decoder.token_log_probs(tokens, plans, Given(None, None)).mean(1)
    with sampling_gradients():
        drawn = [
            decoder.token_log_probs(tokens, plans, Given(None, None)).mean(1) for _ in range(20)
        ]
    assert 0 < torch.stack(drawn).std(0).max() < 0.05
    torch.testing.assert_close(torch.stack(drawn).mean(0), exact, atol=0.02, rtol=0)
