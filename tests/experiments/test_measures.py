import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from experiments import measures, ngrams, speed, topic_methods
from experiments.markov import Memoryless
from helpers import stories

rows = st.lists(st.integers(1, 3), max_size=6)


@given(st.lists(rows, min_size=1, max_size=4), rows)
def test_each_part_of_the_mixture_sums_to_one(corpus, opening):
    counted = ngrams.KneserNey([np.array([*row, 0]) for row in corpus], 5, 0)
    uniform = np.full(len(opening) + 1, 1 / 5)
    each = [ngrams.components(counted, np.array([*opening, last]), uniform) for last in range(5)]
    assert sum(each)[:, -1] == pytest.approx([1] * 4)


def test_kneser_ney_matches_a_case_worked_out_on_paper():
    counted = ngrams.KneserNey([np.array([1, 0]), np.array([1, 0]), np.array([2, 0])], 3, 0)
    unigram = (1 - 0.75 + 0.75 * 3 / 3) / 4  # 1 ends one of four kinds of bigram
    bigram = (1 - 0.75 + 0.75 * 2 * unigram) / 2
    assert counted(np.array([1]))[0] == pytest.approx((2 - 0.75 + 0.75 * 2 * bigram) / 3)


def test_the_weights_are_the_likeliest():
    probabilities = np.array([[1.0] * 3 + [0], [0.0] * 3 + [1]])
    assert ngrams.mixing_weights(probabilities) == pytest.approx([0.75, 0.25])


def test_a_source_is_first_only_within_its_group_and_a_tie_is_a_miss():
    sources, written = ["cat", "dog", "hen", "owl"], ["cat", "cat", "cat cat hen", "hen owl"]
    assert measures.source_first(written, sources, group=2).tolist() == [True, False, True, False]


def test_repeated_trigrams():
    assert measures.repeated_trigrams("a b c A b c") == 0.25
    assert measures.repeated_trigrams("a b") == 0


def test_a_ratio_of_perplexities_is_paired():
    baseline = pd.DataFrame({"tokens": [10, 20, 30], "log_likelihood": [-5.0, -90.0, -20.0]})
    halved = baseline.assign(log_likelihood=baseline.log_likelihood + baseline.tokens * np.log(2))
    assert measures.perplexity_ratio(halved, baseline) == "0.500 (0.500 to 0.500)"


def test_npmi_is_one_for_terms_that_go_together_and_zero_for_independent_ones():
    texts = ["dark matter cat dog", "dark matter cat", "dog", "owl"]
    assert topic_methods.npmi(texts, [["dark matter", "cat"]]) == pytest.approx(1)
    assert topic_methods.npmi(texts, [["cat", "dog"]]) == pytest.approx(0)
    assert topic_methods.npmi(texts, [["cat", "owl"]]) == -1


def test_only_the_usual_planner_remembers_earlier_latents(make_pair):
    model, _ = make_pair()
    z_t, z = torch.randn(1, model.global_dim), torch.randn(1, 3, model.local_dim)
    changed = torch.cat([z[:, :1] + 1, z[:, 1:]], 1)
    memoryless = Memoryless(model.global_dim + model.local_dim, 4)
    assert memoryless(z_t, z)[:, 1:].equal(memoryless(z_t, changed)[:, 1:])
    assert not model.planner(z_t, z)[:, 1:].equal(model.planner(z_t, changed)[:, 1:])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_side_of_the_benchmark_counts_the_same_tokens(decoder, monkeypatch):
    monkeypatch.setattr(speed, "DISTILGPT2", decoder)
    texts = stories(12)
    wanted = ppl.Run(ppl.LM(decoder)).evaluate(texts).tokens
    sides = (
        speed.by_fit(texts, 0),
        speed.by_trainer(texts, 0, False),
        speed.by_trainer(texts, 0, True),
    )
    for ends, tokens in sides:
        assert (len(ends), len(tokens), sum(tokens)) == (3, 3, wanted)
