import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl_models.models.norbert.metrics import bleu, bleu_counts, masked_bleu_counts

WORDS = st.lists(st.sampled_from("abc"), min_size=1, max_size=9)


def test_masked_bleu_worked_out_on_paper():
    """a man [rides] his bike down the [road], where "hill" is written for "road".

    On "rides" lie 1, 2, 3 and 3 n-grams, all right. On "road" lies one of each order, all wrong.
    """
    reference = ["a", "man", "rides", "his", "bike", "down", "the", "road"]
    holes = [word in ("rides", "road") for word in reference]
    counts = masked_bleu_counts([*reference[:-1], "hill"], reference, holes)
    assert counts == [2, 2, 1, 2, 3, 3, 2, 3, 4, 4]
    assert bleu(np.array([counts])) == pytest.approx(100 * (1 / 2 * 2 / 3 * 3 / 4 * 3 / 4) ** 0.25)
    # Stopping before the second hole leaves only right n-grams, and half of the length.
    short = masked_bleu_counts(reference[:-1], reference, holes)
    assert bleu(np.array([short])) == pytest.approx(100 * math.exp(1 - 2))
    assert bleu(np.array([masked_bleu_counts(reference, reference, holes)])) == pytest.approx(100)
    assert math.isnan(bleu(np.array([masked_bleu_counts(reference, reference, [False] * 8)])))


@given(WORDS, WORDS)
def test_with_holes_everywhere_it_is_sacrebleus(candidate, reference):
    wanted = bleu_counts(" ".join(candidate), " ".join(reference))
    assert masked_bleu_counts(candidate, reference, [True] * 9) == wanted


def test_chinese_is_counted_by_characters():
    assert bleu_counts("他来了她走了", "他来了他走了") == bleu_counts("a b c d e c", "a b c a e c")
