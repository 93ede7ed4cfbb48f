import json
from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.data.sentences import sentence_breaks

RIGHT = [
    ["他来了。", "她走了。"],
    ["他说：“来了。”", "真的吗?", "是。"],  # noqa: RUF001
    ["こんにちは。", "元気です。"],
    ["यह घर है।", " वह पेड़ है।"],
    ["Results", "\n\nIt rose."],
    ["Results", " \n \nIt rose,\nand fell."],
    ["why ? ? ?", " ok ."],
    ["is it good ?", " yes it is !", " we left ."],
    ["It was bad :( and cold.", " We left.", " It was fine :) later."],
    ["It cost $20.", " Then it was 30$ here.", " We left."],
    ["He is 5'10\" tall.", " She is not.", ' "So," she said.'],
    ["the soup was hot .", " we left ! ! !"],
    ["1. Heat it."],
    ["1. Heat it.", " 2. Stir it."],
    ["It opened on Jan. 5 in town.", " Nobody came."],
    ["Done.", "\n\nPart two\n\n---", "\n\nIt ends. 🙂"],
    ["It costs $5.", " That is $3 more."],
    ["See Eq. (3), Sec. 2 and example.Org for it.", " It is short."],
    [r"We take $n! + x\!y$ steps.", r" Then $f(x) = 1.$", " So it ends."],
    ["For $z<1$ it holds.", " Above, it fails.", " For $z>2$ it holds."],
    [r"Schr\"odinger wrote it.", r" H\"older did not."],
    ["We give (1) a bound; (2) a proof.", " It is tight.", " It is fast, at 3 km/s.", " Try it."],
]


def sentences(text, splitter="sentencex"):
    return [text[a:b] for a, b in pairwise([0, *sentence_breaks(text, splitter), None])]


@pytest.mark.parametrize("wanted", RIGHT, ids=lambda each: ascii(each[0][:12]))
def test_ordinary_text(wanted):
    assert sentences("".join(wanted)) == wanted


@given(st.lists(st.sampled_from([*'?!.。$"()\n 1a猫🙂', "\n\n", "Word", ". ", r"\("])).map("".join))
def test_every_sentence_of_a_text_with_words_has_one(text):
    for splitter in ("sentencex", "lines"):
        assert all(part.strip() for part in sentences(text.strip(), splitter)) or not text.strip()
    if any(map(str.isalnum, text)):
        assert all(any(map(str.isalnum, part)) for part in sentences(text.strip()))


TEXT = "Results\n\nIt rose. It fell\non Jan. 5"
BY_SPLITTER = {
    "sentencex": ["Results", "It rose.", "It fell\non Jan. 5"],
    "punkt": ["Results\n\nIt rose.", "It fell\non Jan.", "5"],
    "lines": ["Results", "It rose. It fell", "on Jan. 5"],
}


@pytest.mark.filterwarnings("ignore:The corpus was prepared")
@pytest.mark.parametrize("splitter", BY_SPLITTER)
def test_a_run_and_a_prepared_corpus_keep_their_splitter(
    make_pair, tmp_path, decoder, command, splitter
):
    (data := tmp_path / "a.json").write_text(json.dumps([TEXT, *stories(4)]))
    flags = ["--decoder", decoder, *["--splitter", splitter] * (splitter != "sentencex")]
    assert command("prepare", data, "--out", tmp_path / "a.h5", *flags)["splitter"] == splitter
    command("train", "lm", data, "--steps", 1, "--out", tmp_path / "a", *flags)
    command("train", "lm", tmp_path / "a.h5", "--steps", 1, "--out", tmp_path / "b", *flags[:2])
    prepared = ppl.Corpus.read(tmp_path / "a.h5")
    ppl.fit(*make_pair(), prepared, steps=1, out=tmp_path / "c", progress=False)
    given = ppl.load(tmp_path / "c", model=make_pair()[0])
    for run in (*(ppl.load(tmp_path / name) for name in "abc"), given):
        assert run.model.collate([TEXT]).sentences == [BY_SPLITTER[splitter]]
    # A model that has chosen keeps its choice, whatever the corpus was prepared with.
    assert (
        ppl.Run(*make_pair(splitter="lines")).posterior(prepared).sentences[0]
        == BY_SPLITTER["lines"]
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.xlsx"])
def test_a_column_of_lists_gives_the_sentences(make_pair, tmp_path, decoder, command, name):
    lists = [["No stop", "It's one. Not two.", "猫"], ["Alone."]]
    frame, file = pd.DataFrame({"text": lists}), tmp_path / name
    if name == "a.jsonl":
        frame.to_json(file, orient="records", lines=True)
    else:
        getattr(frame, {"a.xlsx": "to_excel"}.get(name, f"to_{file.suffix[1:]}"))(file, index=False)
    command("prepare", file, "--decoder", decoder, "--out", tmp_path / "a.h5")
    run = ppl.Run(*make_pair(splitter="sentencex"))
    for corpus in (ppl.Corpus.read(file), ppl.Corpus.read(tmp_path / "a.h5"), ppl.Corpus(lists)):
        assert corpus.texts == ["No stop It's one. Not two. 猫", "Alone."]
        assert run.posterior(corpus).sentences == lists


def test_the_pieces_of_a_long_list_keep_its_sentences(make_pair):
    given = [text.replace(".", "") for text in stories(20)]
    with pytest.warns(UserWarning, match="Split 1 long document"):
        found = ppl.Run(*make_pair()).posterior([given]).sentences
    assert len(found) > 2 and [each for piece in found for each in piece] == given


def test_a_list_of_words_is_not_taken_for_sentences():
    with pytest.raises(ppl.InputError, match="list of words"):
        ppl.Corpus([["the", "soup", "was", "very", "hot", "."]])
