"""Files as other programs export them, and columns that they lack."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.data.config import ReadConfig
from ppl_models.data.corpus import read_start
from ppl_models.data.files import OutputFile

TAGGED = "PT J\nTI A title\nAB An abstract, and\n   its second line.\nER\n"


def write(folder, name, content):
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


ROWS = [["id", "text"], *enumerate(stories(3))]
SOURCES = {
    "tagged.txt": TAGGED,
    "packed.txt.gz": gzip.compress(TAGGED.encode()),
    "table.txt": table(ROWS, delimiter="\t"),
    "strings.json": json.dumps(stories(3)),
    "a.jsonl": '{"text": "One."}\n' * 3,
    "a.csv": table(ROWS),
    "a.xlsx": workbook(ROWS),
    "a.parquet": pd.DataFrame({"text": stories(3)}).to_parquet(),
    "texts/a.txt": "One.",
    "notes/a.md": "One.",
}


@pytest.mark.parametrize("option", ["text_field", "title_field"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_column_that_is_not_there_is_an_error(tmp_path, name, option):
    write(tmp_path, name, SOURCES[name])
    path = tmp_path / name.split("/")[0]
    assert ppl.Corpus.read(path, text_field="text").texts == ppl.Corpus.read(path).texts != []
    message = f'column "AB".*--{option.replace("_", "-")}'
    with pytest.raises(ppl.InputError, match=message):
        ppl.Corpus.read(path, **{option: "AB"})
    with pytest.raises(ppl.InputError, match=message):  # as under --limit
        read_start(path, ReadConfig.parse({option: "AB"}), 1)


def test_whole_lines_have_no_columns_either(tmp_path):
    file = write(tmp_path, "a.txt", table(ROWS, delimiter="\t"))
    with pytest.raises(ppl.InputError, match='no column "id": with --whole-lines'):
        ppl.Corpus.read(file, "id", whole_lines=True)


def test_a_column_may_first_appear_in_a_late_record(tmp_path):
    file = write(tmp_path, "a.jsonl", '{"text": "a"}\n' * 50 + '{"text": "b", "name": "B"}')
    assert [each.title for each in ppl.Corpus.read(file, title_field="name")] == [""] * 50 + ["B"]


@pytest.mark.parametrize(
    "content",
    [
        "Body\nYes, we did.\nNo.\n",
        'who, body\nAnn Lee,"Yes, we did."\nBo Ek, No.\nCy Ng, \n',
        '"id"\t"body"\n1\tYes, we did.\n2\tNo.\n',
    ],
)
def test_a_txt_file_whose_header_has_the_column_is_a_table(tmp_path, content):
    corpus = ppl.Corpus.read(write(tmp_path, "a.txt", content), "body")
    assert (corpus.texts, corpus.rows.tolist()) == (["Yes, we did.", "No."], [0, 1])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_remembered_or_inherited_column_is_no_request(command, decoder, tmp_path):
    data = write(tmp_path, "a.csv", table([["id", "body"], *enumerate(stories(8))]))
    plain, run = write(tmp_path, "a.txt", "\n".join(stories(8))), tmp_path / "run"
    train, column = ["train", "lm", "--decoder", decoder, "--steps"], ["--text-field", "body"]
    assert command(*train, 1, data, *column, "--valid", plain, "--out", run)["valid_documents"] == 8
    assert len({command("evaluate", run, each)["perplexity"] for each in (plain, data)}) == 1
    further = command(*train, 1, plain, "--valid", data, "--from", run, "--out", tmp_path / "b")
    assert (further["documents"], further["valid_documents"]) == (8, 8)
    assert command("bleu", plain, data, *column)["candidates"] == 8

    other = write(tmp_path, "other.csv", table(ROWS))
    for words in (
        ["evaluate", run, plain, *column],
        ["prepare", plain, *column, "--decoder", decoder],
        ["bleu", data, plain, *column],
        [*train, 1, plain, *column, "--out", tmp_path / "c"],
        [*train, 1, data, *column, "--valid", other, "--out", tmp_path / "d"],
    ):
        assert 'has no column "body"' in command(*words, fails=True)
    for words in ([plain, data, "--candidate-field", "body"], [other, data]):
        assert "--candidate-field" in command("bleu", *words, *column, fails=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_stored_an_ignored_column_resumes(command, decoder, tmp_path):
    plain, run = write(tmp_path, "a.txt", "\n".join(stories(8))), tmp_path / "run"
    words = ["train", "lm", plain, "--decoder", decoder, "--out", run, "--steps"]
    command(*words, 1)
    index = json.loads((run / "run.json").read_text())
    index["settings"]["reading"]["text_field"] = "body"  # as 0.2.0 stored it
    (run / "run.json").write_text(json.dumps(index))
    assert command(*words, 2, "--resume")["steps"] == 2


NAMES = ["StartDate", "ResponseId", "Q1", "Q2"]
WORDING = ["Start Date", "Response ID", "What did you like, and why?", "Age"]
IDS = [
    '{"ImportId":"startDate","timeZone":"America/Denver"}',
    *(f'{{"ImportId":"{each}"}}' for each in ("_recordId", "QID1_TEXT", "QID2")),
]
ANSWERS = [
    ["2020-01-31 10:00:00", "R_1", "The soup, mostly.", "31"],
    ["2020-02-01 11:00:00", "R_2", "", "45"],
    ["2020-02-02 12:00:00", "R_3", "Nothing.", "28"],
]
EXPORT = [NAMES, WORDING, IDS, *ANSWERS]
SURVEYS = {
    "a.csv": table(EXPORT),
    "a.tsv": table(EXPORT, delimiter="\t").encode("utf-16"),
    "unquoted.tsv": "\n".join(map("\t".join, EXPORT)).encode("utf-16"),
    "a.txt": table(EXPORT, delimiter="\t").encode("utf-16"),
    "resaved.xlsx": workbook(EXPORT),
    "a.xlsx": workbook([NAMES, WORDING, *ANSWERS]),
    "no wording.csv": table([NAMES, IDS, *ANSWERS]),
    "german.csv": table([NAMES, ["Startdatum", "Antwort-ID", "Warum?", "Alter"], IDS, *ANSWERS]),
    "legacy.csv": table([NAMES, WORDING, [each.replace('"', "'") for each in IDS], *ANSWERS]),
    "cleaned.csv": table([NAMES, *ANSWERS]),
}


@pytest.mark.parametrize("name", SURVEYS)
def test_a_survey_from_qualtrics_has_only_its_answers(tmp_path, name):
    corpus = ppl.Corpus.read(write(tmp_path, name, SURVEYS[name]), "Q1")
    found = [(each.row, each.text, each.fields["Q2"]) for each in corpus]
    assert found == [(0, "The soup, mostly.", "31"), (2, "Nothing.", "28")]
    assert corpus.skipped == [(1, "empty")]


def test_a_survey_keeps_its_lines_numbers_and_may_have_no_answers(tmp_path):
    with pytest.raises(ppl.InputError, match="line 7 has 5 cells"):
        ppl.Corpus.read(write(tmp_path, "a.csv", table([*EXPORT, [*"abcde"]])), "Q1")
    with pytest.raises(ppl.InputError, match="is empty"):
        ppl.Corpus.read(write(tmp_path, "a.csv", table(EXPORT[:3])), "Q1")


def test_a_text_about_qualtrics_is_no_header(tmp_path):
    texts = ["Start Date", IDS[0]]
    file = write(tmp_path, "a.csv", table([["id", "text"], *enumerate(texts)]))
    assert ppl.Corpus.read(file).texts == texts


SPOKEN = [["id", "text"], [1, "It's fine"], [2, 'Well, he said "no",\nand left']]
APOSTROPHES = {
    "all.csv": table(SPOKEN, quotechar="'", quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(SPOKEN, quotechar="'", quoting=csv.QUOTE_ALL, delimiter=";"),
    "minimal.csv": table(SPOKEN, quotechar="'"),
    "late.csv": table([*SPOKEN[:1], *[[0, "Fine"]] * 99, *SPOKEN[1:]], quotechar="'"),
    "weka.csv": "id,text\n1,'It\\'s fine, really'\n",
    "typed.csv": "'id','text'\n'1','It's fine, really'\n",
}


@pytest.mark.parametrize("name", APOSTROPHES)
def test_cells_that_are_quoted_with_apostrophes_are_named_as_the_cause(tmp_path, name):
    with pytest.raises(ppl.InputError, match=f"{name}.* with apostrophes.*quotechar"):
        ppl.Corpus.read(write(tmp_path, name, APOSTROPHES[name]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text\n1,'Tis the season, friends\n2,the dogs' bowls\n", "has 3 cells"),
        ("id,text\n1,'Yes'\n2,\"Open\n", "quote mark out of place"),
        ("id,body\n1,'Yes'\n", "has no column"),
    ],
)
def test_apostrophes_are_not_blamed_for_another_fault(tmp_path, content, cause):
    with pytest.raises(ppl.InputError, match=cause):
        ppl.Corpus.read(write(tmp_path, "a.csv", content))


@given(st.lists(st.text("a', ", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_apostrophes_in_a_text_are_kept(tmp_path_factory, texts):
    content = table([["id", "text"], *enumerate(texts)])
    assert ppl.Corpus.read(write(tmp_path_factory.mktemp("a"), "a.csv", content)).texts == texts


def test_a_folder_of_markdown_and_text_files(tmp_path):
    files = {
        "a.md": "\ufeff---\r\ntitle: 'One: a'\r\nid: 007\r\ntags: [no, b]\r\n---\r\n# One\r\n",
        "b.MD": '+++\ntitle = "Two"\n+++\nTwo.',
        "c.txt": "---\ntitle: Three\n---\nThree.",
        "d/e.Markdown": "Four.",
        "f.md.gz": gzip.compress(b"---\n# A comment\nfile: scan.pdf\n...\nFive."),
        "g.md": "---\ntitle: Nothing else\n---",
        "README.md": "About these.",
        ".obsidian/h.md": "Hidden.",
    }
    for name, content in files.items():
        write(tmp_path, name, content)
    corpus = ppl.Corpus.read(tmp_path, title_field="title")
    assert corpus.texts == ["# One", "Two.", files["c.txt"], "Four.", "Five."]
    assert [each.title for each in corpus] == ["One: a", "Two", "", "", ""]
    assert corpus[0].fields == {"file": "a.md", "id": "007", "tags": ["no", "b"]}
    assert corpus[4].fields == {"file": "f.md.gz", "file (front matter)": "scan.pdf"}
    assert corpus.skipped_reasons == {"empty": 1, "a README or licence": 1}
    with pytest.raises(ppl.InputError, match="would become one of its input's documents"):
        OutputFile(tmp_path / "out.md", overwrite=False, inputs=[tmp_path])


@pytest.mark.parametrize(
    "text",
    [
        "---\nProse between rules, as: this.\n---\nMore.",
        "---\n# A slide\n---\n# Another",
        "---\ntitle: never closed",
        "First.\n\n---\ntitle: too late\n---",
    ],
)
def test_a_horizontal_rule_is_no_front_matter(tmp_path, text):
    write(tmp_path, "a.md", text)
    assert ppl.Corpus.read(tmp_path).texts == [text]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("---\nid: 1\ntitle: One: a\n---\n", "line 3"),
        ("+++\nid = 1\ntitle = One\n+++\n", "line 3"),
        ("---\na: &a [x, x]\nb: [*a, *a]\n---\n", "alias"),
    ],
)
def test_broken_front_matter_is_refused_with_its_place(tmp_path, content, cause):
    write(tmp_path, "a.md", f"{content}A text.")
    with pytest.raises(ppl.InputError, match=rf"a\.md has front matter.*{cause}"):
        ppl.Corpus.read(tmp_path)


def test_splits_are_not_taken_for_columns():
    part = datasets.Dataset.from_dict({"text": stories(2)})
    splits = datasets.DatasetDict(unsupervised=part, test=part)
    streamed = datasets.IterableDatasetDict(unsupervised=part.to_iterable_dataset())
    for given_ in (splits, streamed, dict(splits)):
        for read in (ppl.Corpus, ppl.Corpus.from_dataset):
            with pytest.raises(ppl.InputError, match=r'Choose a split.*data\["unsupervised"\]'):
                read(given_)
    assert ppl.Corpus(splits["unsupervised"]).texts == stories(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_prepared_corpus_has_only_the_columns_that_it_was_made_from(command, decoder, tmp_path):
    rows = [["body", "name", "other"], *([text, "A dog", "A cat"] for text in stories(8))]
    data, prepared = write(tmp_path, "a.csv", table(rows)), tmp_path / "a.h5"
    columns = ["--text-field", "body", "--title-field", "name", "--decoder", decoder]
    command("prepare", data, *columns, "--out", prepared)
    assert ppl.Corpus.read(prepared, "Body", title_field="name").texts == stories(8)
    for option in ("text_field", "title_field"):
        with pytest.raises(ppl.InputError, match=r'no column "other": its \w+ were prepared from'):
            ppl.Corpus.read(prepared, **{option: "other"})

    renamed = write(tmp_path, "b.csv", table([["story", "heading", "other"], *rows[1:]]))
    columns = ["--text-field", "story", "--title-field", "heading", "--decoder", decoder]
    train = ["train", "lm", "--steps", 1]
    command(*train, renamed, *columns, "--out", run := tmp_path / "run")
    assert len({command("evaluate", run, each)["perplexity"] for each in (renamed, prepared)}) == 1
    assert command(*train, prepared, "--from", run, "--out", tmp_path / "b")["steps"] == 1
