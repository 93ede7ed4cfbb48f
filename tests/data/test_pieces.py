"""Long and odd documents."""

import unicodedata

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.run.held_out import split_for_training

pytestmark = pytest.mark.filterwarnings("ignore:(Skipped|Split)")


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
    assert len(scores.per_piece) > 2 and scores.documents == 1 and scores.perplexity_se is None


@given(
    st.lists(
        st.sampled_from(["A dog. ", "dog ", "~" * 70, "猫" * 30, "e\u0323\u0302" * 9, "\n\n"]),
        max_size=40,
    )
)
def test_by_default_any_text_is_kept_whole_in_pieces_that_fit(model, parts):
    (whole,) = ppl.Corpus(["Go " + "".join(parts)])
    kept = model.keep([whole])
    assert "".join("".join(kept.texts).split()) == "".join(whole.text.split())
    assert not kept.skipped and model.collate(kept).tokens.shape[1] <= 128
    assert not any(unicodedata.combining(text[0]) for text in kept.texts)


def test_a_long_sentence_is_cut_between_words(model):
    kept = model.keep([sentence := "The cat follows a dog and " * 30 + "a map."])
    assert len(kept) > 1 and " ".join(kept.texts) == sentence


def test_skipping_is_the_option_and_max_tokens_is_a_filter(model):
    texts = ["A dog.", f"A dog. The {'~' * 200}. A cat."]
    too_long = [(1, "too long for the decoder's 128 positions")]
    assert model.keep(texts, skip_long=True).skipped == too_long
    assert model.keep(texts, split_long=False).skipped == too_long
    assert model.keep(texts, max_tokens=150).skipped == [(1, "over 150 tokens")]
    assert {d.row for d in model.keep(texts, min_tokens=150, max_tokens=300)} == {1}
    both = model.keep(texts, split_long=True, skip_long=True)
    assert (both.texts, both.skipped) == (["A dog.", "A dog.", "A cat."], too_long)


def test_a_title_that_leaves_no_room_is_the_reason(decoder):
    kept = ppl.LM(decoder, conditional=True).keep(ppl.Corpus(["A dog."] * 2, ["A", "~" * 130]))
    assert kept.skipped == [(1, "with a title too long for the decoder's 128 positions")]


@pytest.mark.parametrize("kind", ["ht-hvae", "norbert"])
def test_training_and_scoring_use_every_long_document(tmp_path, command, decoder, bert, kind):
    (data := tmp_path / "a.txt").write_text(
        "\n".join(" ".join(stories(n, n)) for n in (30, 1, 25, 20))
    )
    network = (
        ["--decoder", decoder] if kind == "ht-hvae" else ["--encoder", bert, "--layer", "none"]
    )
    run, out = tmp_path / "run", tmp_path / "scores.csv"
    assert command("train", kind, data, *network, "--steps", 1, "--out", run)["skipped"] == 0
    scoring = ["evaluate", run, data, "--out", out, "--overwrite"]
    scoring += ["--particles", 1, "--estimator", "is"] * (kind == "ht-hvae")
    assert command(*scoring)["skipped"] == 0
    table, limited = pd.read_csv(out), command(*scoring, "--limit", 2)
    assert table.row.tolist() == [0, 1, 2, 3] and table.tokens[0] > 128
    assert (limited["documents"], limited["tokens"]) == (2, table.tokens[:2].sum())
    assert command(*scoring, "--skip-long")["skipped"] == 3


def test_a_split_keeps_a_documents_pieces_together(model):
    train, test = model.keep([" ".join(stories(20, n)) for n in range(12)]).split(1, 1)
    assert sorted([*{d.row for d in train}, *{d.row for d in test}]) == [*range(12)]


def test_prepare_keeps_a_documents_pieces_in_one_part(tmp_path, command, decoder):
    (data := tmp_path / "a.txt").write_text("\n".join(" ".join(stories(20, n)) for n in range(12)))
    out = tmp_path / "a.h5"
    command("prepare", data, "--decoder", decoder, "--split-long", "--split", "1,1", "--out", out)
    train, test = ([d.row for d in ppl.Corpus.read(out, part=part)] for part in ("train", "test"))
    assert len(train) > 2 * len({*train}) and len(test) > 2 * len({*test})
    assert sorted([*{*train}, *{*test}]) == [*range(12)]


@pytest.mark.parametrize("documents", [1, 60])
def test_held_out_validation_divides_a_document_only_if_it_has_no_other(model, documents):
    texts = [" ".join(stories(10, n)) for n in range(documents)]
    _, train, valid, _ = split_for_training(model, model.keep(texts, split_long=True), None, 9)
    assert len({d.row for d in valid}) == min(documents, 3)  # a twentieth
    assert len(valid) <= 9 and len(train) + len(valid) == len(model.keep(texts))
    assert len({d.row for d in valid} & {d.row for d in train}) == (documents == 1)


def test_odd_texts_train_and_score_or_are_counted(tmp_path, command, decoder):
    texts = ["Ёж спит. 猫が好き。", "🙂🙂", "", r"Let $\alpha = 1.5$. Then \emph{x}.", "no stop"]
    texts += ["No. " * 300, "مرحبا", "?!", "Oh! " * 20]
    pd.DataFrame({"text": texts, "id": 1}).to_csv(data := tmp_path / "a.csv", index=False)
    run, out = tmp_path / "run", tmp_path / "scores.csv"
    trained = command("train", "ht-hvae", data, "--decoder", decoder, "--steps", 2, "--out", run)
    scores = command("evaluate", run, data, "--particles", 2, "--estimator", "is", "--out", out)
    assert trained["skipped"] == scores["skipped"] == 1
    assert [*scores["skipped_reasons"]] == ["empty"]
    table = pd.read_csv(out)
    assert table.row.tolist() == [0, 1, 3, 4, 5, 6, 7, 8] and (table.perplexity > 1).all()


def test_a_run_knows_a_document_that_it_trained_on_in_other_pieces(decoder):
    texts, model = [" ".join(stories(4, seed)) for seed in range(2)], ppl.LM(decoder)
    small = model.keep(texts, max_tokens=15, split_long=True)
    run = ppl.fit(model, None, small, epochs=1, valid_size=0, progress=False)
    with pytest.warns(UserWarning, match="trained on"):
        scores = run.evaluate(texts, progress=False)
    assert scores.trained_on == scores.documents < len(small)
