"""Long and odd documents."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.recipes.held_out import training_and_validation

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


@pytest.fixture(scope="module")
def model(decoder):
    return ppl.LM(decoder)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.none() | st.integers(30, 200))
def test_pieces_fit_and_make_up_their_document(model, sizes, most):
    texts = [" ".join(stories(size, seed=size)) for size in sizes]
    kept = model.keep(texts, split_long=True, max_tokens=most)
    assert [" ".join(d.text for d in kept if d.row == row) for row in range(len(texts))] == texts
    assert not kept.skipped and not model.keep(kept, max_tokens=most).skipped


def test_pieces_count_as_one_document_in_a_standard_error(model):
    scores = ppl.Run(model).evaluate(model.keep([" ".join(stories(20))], split_long=True))
    assert scores.documents > 2 and scores.perplexity_se is None


def test_a_sentence_that_cannot_fit_is_counted(model):
    kept = model.keep([f"A dog. The {'~' * 200}. A cat."], split_long=True)
    assert kept.texts == ["A dog.", "A cat."]
    assert kept.skipped == [(0, "too long for the decoder's 128 positions")]


def test_prepare_keeps_a_documents_pieces_in_one_part(tmp_path, command, decoder):
    (data := tmp_path / "a.txt").write_text("\n".join(" ".join(stories(20, n)) for n in range(12)))
    out = tmp_path / "a.h5"
    command("prepare", data, "--decoder", decoder, "--split-long", "--split", "1,1", "--out", out)
    train, test = ([d.row for d in ppl.Corpus.read(out, part=part)] for part in ("train", "test"))
    assert len(train) > 2 * len({*train}) and len(test) > 2 * len({*test})
    assert sorted([*{*train}, *{*test}]) == [*range(12)]


@pytest.mark.parametrize("documents", [1, 60])
def test_held_out_validation_divides_one_document_at_most(model, documents):
    texts = [" ".join(stories(10, n)) for n in range(documents)]
    _, train, valid = training_and_validation(model, model.keep(texts, split_long=True), None, 9)
    assert len({*valid.texts}) == min(documents, 9)
    assert len({d.row for d in valid} & {d.row for d in train}) <= 1


def test_odd_texts_train_and_score_or_are_counted(tmp_path, command, decoder):
    texts = ["Ёж спит. 猫が好き。", "🙂🙂", "", r"Let $\alpha = 1.5$. Then \emph{x}.", "no stop"]
    texts += ["No. " * 300, "مرحبا", "?!", "Oh! " * 20]
    pd.DataFrame({"text": texts, "id": 1}).to_csv(data := tmp_path / "a.csv", index=False)
    run, out = tmp_path / "run", tmp_path / "scores.csv"
    trained = command("train", "ht-hvae", data, "--decoder", decoder, "--steps", 2, "--out", run)
    scores = command("evaluate", run, data, "--particles", 2, "--out", out)
    assert trained["skipped"] == scores["skipped"] == 2
    assert [*scores["skipped_reasons"]] == ["empty", "too long for the decoder's 128 positions"]
    table = pd.read_csv(out)
    assert table.row.tolist() == [0, 1, 3, 4, 6, 7, 8] and (table.perplexity > 1).all()
