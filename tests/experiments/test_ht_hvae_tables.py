import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import all_sequences, save_network, shake, stories, two_word_tokenizer

FOLDER = Path(__file__).parents[2] / "experiments/ht_hvae"
NGRAMS = runpy.run_path(FOLDER / "ngrams.py")
rows = st.lists(st.integers(1, 3), max_size=6)


@given(st.lists(rows, min_size=1, max_size=4), rows)
def test_each_part_of_the_mixture_sums_to_one(corpus, opening):
    ngrams = NGRAMS["KneserNey"]([np.array([*row, 0]) for row in corpus], 5, 0)
    uniform = np.full(len(opening) + 1, 1 / 5)
    each = [NGRAMS["components"](ngrams, np.array([*opening, last]), uniform) for last in range(5)]
    assert sum(each)[:, -1] == pytest.approx([1] * 4)


def test_kneser_ney_matches_a_case_worked_out_on_paper():
    ngrams = NGRAMS["KneserNey"]([np.array([1, 0]), np.array([1, 0]), np.array([2, 0])], 3, 0)
    unigram = (1 - 0.75 + 0.75 * 3 / 3) / 4  # 1 ends one of four kinds of bigram
    bigram = (1 - 0.75 + 0.75 * 2 * unigram) / 2
    assert ngrams(np.array([1]))[0] == pytest.approx((2 - 0.75 + 0.75 * 2 * bigram) / 3)


def test_the_weights_are_the_likeliest():
    probabilities = np.array([[1.0] * 3 + [0], [0.0] * 3 + [1]])
    assert NGRAMS["mixing_weights"](probabilities) == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize("model_class", [ppl.LM, ppl.HTHVAE])
def test_a_mixed_decoder_sums_to_one_over_all_sequences(tmp_path, monkeypatch, model_class):
    monkeypatch.syspath_prepend(FOLDER)
    model = model_class(save_network(tmp_path, "gpt2", two_word_tokenizer()))
    shake(model)
    mixture = runpy.run_path(FOLDER / "mixing.py")["Mixture"](model, ppl.Corpus(["a b a", "b b"]))
    batch, _ = all_sequences(model, 4)
    tokens = batch.tokens
    plans = torch.randn(5, 128).expand(len(tokens), -1, -1) if model.decoder.has_markers else None

    def probabilities():
        return model.likelihood(batch, plans).log_prob(tokens.clone()).exp()

    alone = probabilities()
    with model.scored_by(mixture):
        assert probabilities().sum().item() == pytest.approx(1, abs=1e-5)
        assert (probabilities() - alone).abs().sum() > 0.1
        mixture.weights = np.array([1.0, 0, 0, 0])
        torch.testing.assert_close(probabilities(), alone)


def test_with_one_text_a_group_bleus_error_is_that_of_a_mean(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    texts, references = stories(6), stories(9, seed=1)
    each = [ppl.bleu([text], references)["bleu_4"] for text in texts]
    found = runpy.run_path(FOLDER / "measures.py")["bleu"](texts, references)
    assert found["errors"]["bleu_4"] == pytest.approx(np.std(each, ddof=1) / 6**0.5, abs=1e-4)
    assert found["errors"]["bleu_4"] > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_table_is_written_and_no_row_runs_twice(
    tmp_path, decoder, encoder, monkeypatch, capsys
):
    lines = (json.dumps({"text": text, "name": text[:9]}) for text in stories(300))
    (data := tmp_path / "review.json").write_text("\n".join(lines))
    words = [data, "--preset", "smoke", "--out", tmp_path, "--decoder", decoder]
    words += ["--encoder", encoder, "--title-field", "name", "--min-tokens", 1]
    monkeypatch.syspath_prepend(FOLDER)

    def run(*more):
        monkeypatch.setattr(sys, "argv", ["tables", *map(str, [*words, *more])])
        runpy.run_path(FOLDER / "tables.py", run_name="__main__")
        return capsys.readouterr()

    first = run().out
    rescored = "lm with n-grams and a cache", "HT-HVAE, refined"
    for row in (*rescored, "ARAE", "flat encoder", "HT-HVAE with titles"):
        assert f"| {row} |" in first
    assert (tmp_path / "smoke/bleu.png").exists()
    result = json.loads((tmp_path / "smoke/results/ht-hvae-seed-1.json").read_text())
    assert result["settings"]["training"]["seed"] == 1
    assert result["versions"]["torch"] and result["hardware"]["cores"]
    shutil.rmtree(tmp_path / "smoke/runs")
    again = run()
    assert again.out == first and "Computing" not in again.err
    with pytest.raises(SystemExit, match="other data or settings"):
        run("--max-tokens", 30)
