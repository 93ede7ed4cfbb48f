"""A piece knows its source, and every split keeps it with the others of that source."""

import lzma
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.cli.main import main
from ppl_models.data.joining import Sources
from ppl_models.run.held_out import split_for_training

pytestmark = pytest.mark.filterwarnings("ignore:(Skipped|Split|The training data holds)")

# These were prepared into each formats/pieces-format-*.h5.xz, with --split 1,1.
TEXTS = ["\n\n".join(stories(1 + 3 * (n % 4), n)) for n in range(12)]


@pytest.fixture(scope="module")
def model(decoder):
    return ppl.LM(decoder)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, decoder):
    folder = tmp_path_factory.mktemp("joining")
    pd.DataFrame({"text": TEXTS}).to_csv(folder / "a.csv", index=False)
    flags = ["--decoder", decoder, "--split", "1,1", "--out", str(folder / "a.h5")]
    assert main(["prepare", str(folder / "a.csv"), *flags]) == 0
    return folder / "a.h5"


@pytest.fixture(scope="module")
def forms(model, prepared):
    """The same documents, as each way of reading gives them."""
    kept, stored = model.keep(TEXTS), ppl.Corpus.read(prepared)
    again = model.keep(stored, split_long=True, max_tokens=20)
    assert len(TEXTS) < len(kept) == len(stored) < len(again)
    return [ppl.Corpus(TEXTS), kept, stored, again, pickle.loads(pickle.dumps(stored))]


def rows_of(*corpora):
    return [sorted({*each.rows.tolist()}) for each in corpora]


def shuffled(corpus, seed):
    return corpus.take(np.random.default_rng(seed).permutation(len(corpus)))


PARTS = ["A dog. ", "dog ", "~" * 70, "猫" * 30, "\n\n", "\u3000", "Why?\t"]


@given(st.lists(st.sampled_from(PARTS), max_size=30), st.integers(8, 60), st.integers(0, 9))
def test_pieces_of_pieces_join_to_their_very_text_in_any_order(model, parts, most, seed):
    raw = ppl.Corpus(["Go " + "".join(parts)] * 2)
    kept = model.keep(model.keep(raw), split_long=True, max_tokens=most)
    assert shuffled(kept, seed).whole().texts == raw.texts
    for each in (each for each in kept if each.piece):
        assert raw[0].text[each.piece.start :].startswith(each.text)


def test_sentences_that_were_given_are_joined_as_given(model):
    raw = ppl.Corpus([stories(20)])
    assert len(kept := model.keep(raw)) > 2
    assert list(kept.whole()) == list(raw)


@given(st.integers(0, 1000))
def test_equal_rows_and_equal_texts_are_still_other_documents(model, seed):
    files = [[TEXTS[3]], [TEXTS[7]], [TEXTS[3]], ["A dog."], ["A dog."]]  # each has only a row 0
    mixed = ppl.Corpus(each for file in files for each in model.keep(file))
    assert sorted(shuffled(mixed, seed).whole().texts) == sorted(text for (text,) in files)
    assert repr(mixed) == f"<Corpus of 5 documents in {len(mixed)} pieces, 0 skipped>"


@given(st.integers(0, 1000), st.floats(0, 1))
def test_a_split_is_the_same_however_the_corpus_was_read(forms, seed, share):
    wanted = rows_of(*forms[0].split(share, 1 - share))
    for form in forms:
        mixed = shuffled(form, seed)
        assert rows_of(*mixed.split(share, 1 - share)) == wanted
        assert rows_of(*mixed.whole().split(share, 1 - share)) == wanted
        for some, part in zip(rows_of(*mixed[::3].split(share, 1 - share)), wanted, strict=True):
            assert {*some} <= {*part}


def test_prepare_gives_the_parts_that_a_raw_corpus_has_always_had(prepared):
    as_released = [[2, 3, 4, 5, 7, 11], [0, 1, 6, 8, 9, 10]]
    assert rows_of(*ppl.Corpus(TEXTS).split(1, 1)) == as_released
    assert rows_of(*(ppl.Corpus.read(prepared, part=p) for p in ("train", "test"))) == as_released


def test_prepare_counts_documents_and_keeps_sources_when_it_cuts_again(
    prepared, tmp_path, command, decoder
):
    flags = ["--decoder", decoder, "--split-long", "--max-tokens", 20, "--split", "1,1"]
    made = command("prepare", prepared, *flags, "--out", tmp_path / "b.h5")
    again = ppl.Corpus.read(tmp_path / "b.h5")
    assert (made["documents"], made["pieces"]) == (12, len(again))
    assert made["parts"] == {"train": 6, "test": 6}
    assert again.whole().texts == TEXTS


def test_a_sample_and_a_head_take_whole_documents(forms):
    for form in forms:
        assert form.sample(5, 1).whole().texts == forms[0].sample(5, 1).texts
        mixed = shuffled(form, 0)
        assert mixed.head(4).whole().texts == [TEXTS[row] for row in pd.unique(mixed.rows)[:4]]
        assert len({*mixed.sample(5, 1).whole().texts} & {*TEXTS}) == 5


@pytest.mark.parametrize("most", [0, 1, 3, 64])
def test_validation_has_the_same_whole_documents_however_they_were_read(model, most):
    raw = ppl.Corpus([" ".join(stories(8, seed)) for seed in range(60)] * 2)
    small = model.keep(raw, split_long=True, max_tokens=40)
    found = [split_for_training(model, each, None, most) for each in (raw, shuffled(small, 0))]
    held, *_ = rows_of(found[0].held_out)
    assert len(held) == 2 * min(most, 3)  # a twentieth, each with its copy
    for split in found:
        assert rows_of(split.held_out, split.training) == [held, sorted({*range(120)} - {*held})]
        assert len({*split.held_out.texts}) <= most
        assert split.description["documents"] + split.description["valid_documents"] == 120
    chosen = [split_for_training(model, ["A."], e, most).held_out for e in (raw[:60], small[::-1])]
    assert {*chosen[0].source_digests} == {*chosen[1].source_digests}


def test_a_shared_validation_document_is_counted_once_though_cut_otherwise(model):
    small = model.keep(TEXTS[2:4], split_long=True, max_tokens=20)
    with pytest.warns(UserWarning, match="holds 2 validation documents"):
        split_for_training(model, small, TEXTS, 64)


def test_validation_is_as_released_for_short_texts_and_by_piece(model):
    short = split_for_training(model, stories(100), None, 7)
    assert short.held_out.rows.tolist() == [11, 35, 70, 96, 98]
    own, offered = (split_for_training(model, TEXTS, e, 7, by_piece=True) for e in (None, TEXTS))
    assert own.held_out.fingerprint.startswith("098cf0ce609ea210")
    assert offered.description["identity"] == {
        "validation": "7 documents with the fingerprint 75fe7c360a219934",
        "training": "25 documents with the fingerprint 0388c530a98c9974",
    }


def test_a_run_of_format_2_resumes_with_the_pieces_that_it_held_out(tmp_path, monkeypatch):
    archive = Path(__file__).parents[1] / "formats" / "format-2.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with mock.patch("ppl_models.run.job.split_for_training", wraps=split_for_training) as split:
        for steps in ("3", "4"):
            assert (
                main(["train", "lm", "corpus.h5", "--out", "lm", "--resume", "--steps", steps]) == 0
            )
        assert (
            main(["train", "lm", "corpus.h5", "--from", "lm", "--out", "new", "--steps", "1"]) == 0
        )
    assert [call.args[-1] for call in split.call_args_list] == [True, True, False]


def test_a_corpus_of_format_3_gives_its_very_texts_and_their_parts(tmp_path):
    archive = Path(__file__).parents[1] / "formats" / "pieces-format-3.h5.xz"
    (path := tmp_path / "stored.h5").write_bytes(lzma.decompress(archive.read_bytes()))
    corpus = ppl.Corpus.read(path)
    assert (len(corpus), corpus.whole().texts) == (25, TEXTS)
    stored_parts = rows_of(*(ppl.Corpus.read(path, part=part) for part in ("train", "test")))
    assert stored_parts == rows_of(*corpus.split(1, 1)) == rows_of(*ppl.Corpus(TEXTS).split(1, 1))


def test_a_corpus_of_format_2_keeps_its_parts_and_joins_its_pieces(tmp_path, command, decoder):
    archive = Path(__file__).parents[1] / "formats" / "pieces-format-2.h5.xz"
    (old := tmp_path / "old.h5").write_bytes(lzma.decompress(archive.read_bytes()))
    command("prepare", old, "--decoder", decoder, "--out", tmp_path / "new.h5")
    stored_parts = [[3, 4, 5], [0, 1, 2, 6, 7, 8, 9, 10, 11]]
    for path in (old, tmp_path / "new.h5"):
        corpus = shuffled(ppl.Corpus.read(path), 0)
        assert (len(corpus), corpus.source_count) == (25, 12)
        assert all(each.text.split() == TEXTS[each.row].split() for each in corpus.whole())
        assert rows_of(*(ppl.Corpus.read(path, part=p) for p in ("train", "test"))) == stored_parts
        assert rows_of(*corpus.split(1, 1)) == stored_parts


def test_a_skipped_piece_is_not_called_a_document(model):
    texts = ["A dog.", f"A dog. The {'~' * 200}. A cat.", ""]
    with pytest.warns(UserWarning, match="Skipped 1 of 3 documents and 1 piece of long documents"):
        model.keep(texts, split_long=True, skip_long=True)


def test_a_table_sums_numbers_and_hides_no_nan():
    sources = Sources(np.array([0, 1, 0]), np.array([9, 0, 0]))
    pieces = {"row": [4, 4, 4], "n": [1, 2, 3], "x": [np.nan, 1, 2], "text": ["b", "c", "a"]}
    table = sources.table(pd.DataFrame(pieces), text=" ".join)
    assert table.fillna(-1).to_numpy().tolist() == [[4, 4, -1, "a b"], [4, 2, 1, "c"]]
