import csv
import gzip
import io
import json
import tracemalloc
from unittest import mock

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import stories
from ppl_models import Corpus, InputError
from ppl_models.cli.demo_corpus import python_docs

TEXTS = ['She said "go, now"; we went.', "NA", "007", "null", "Café\tau lait.\nNext line."]
LINES = "".join(json.dumps({"id": str(i), "text": text}) + "\n" for i, text in enumerate(TEXTS))


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Corpus.read(folder / name, **options)


def parquet():
    return pd.DataFrame({"id": list("01234"), "text": TEXTS}).to_parquet()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


CELLS = [["id", "Text"], *enumerate(TEXTS)]
OBJECTS = [json.loads(line) for line in LINES.splitlines()]
FORMS = {
    "array.json": (json.dumps(OBJECTS), {}),
    "indented.JSON": (("\n " + json.dumps(OBJECTS, indent=2)).encode("utf-16"), {}),
    "a.xlsx": (workbook(Data=CELLS), {}),
    "titled.XLSX": (workbook(Notes=[["Read me"]], Data=[["Export"], [], *CELLS]), {}),
    "sheets.xlsx": (workbook(Old=CELLS[:2], New=CELLS), {"sheet": "new"}),
    "german.csv": ("sep=;\nTexts, 2024;\n" + table(delimiter=";", quoting=csv.QUOTE_ALL), {}),
    "tabs.csv": (table(delimiter="\t").encode("utf-16-be"), {}),
    "commas.tsv": (table(), {}),
    "a.jsonl": (LINES, {}),
    "yelp.json": (LINES, {}),
    "a.jsonl.gz": (gzip.compress(LINES.encode()), {}),
    "marked.jsonl": (LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), {}),
    "a.csv": (table(), {}),
    "A.CSV.GZ": (gzip.compress(table().encode()), {}),
    "a.tsv": (table(delimiter="\t"), {}),
    "a.parquet": (parquet(), {}),
    "a.parquet.gz": (gzip.compress(parquet()), {}),
    "marked.csv": (table().encode("utf-8-sig"), {}),
    "header.csv": (table(["id", " Text "]), {}),
    "titled.csv": ("My export,\n\n" + table(), {}),
    "gaps.csv": (table().replace("\r\n", "\r\n,\r\n\r\n"), {}),
    "body.csv": (table(["id", "body"]), {"text_field": "body"}),
    "semicolons.csv": (table(delimiter=";"), {}),
    "colons.csv": (table(delimiter=":"), {"separator": ":"}),
    "windows.csv": (table().encode("cp1252"), {"encoding": "cp1252"}),
    "wide.tsv": (table(delimiter="\t").encode("utf-16"), {}),
}


@pytest.mark.filterwarnings("ignore:.*read as one row")
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    content, options = FORMS[name]
    corpus = read(tmp_path, name, content, **options)
    assert corpus.texts == TEXTS
    assert [document.fields for document in corpus] == [{"id": id} for id in "01234"]
    assert corpus.fingerprint == Corpus(TEXTS).fingerprint
    assert not corpus.skipped


FAULTS = {
    "column.csv": (table(["id", "body"]), r'no column "text" \(it has: id, body\).*--text-field'),
    "column.jsonl": ('{"id": 1, "body": "a"}', r'no column "text" \(it has: id, body\)'),
    "colons.csv": ("id:text\n1:a\n", "--separator"),
    "both.csv": ("id,name;text\n1;a\n", "no column"),
    "titled.csv": ("Export\nid,body\n1,a\n", r"line 2 has no column .*it has: id, body"),
    "sheets.xlsx": (workbook(Old=CELLS, New=CELLS), "sheets Old, New. Pass --sheet"),
    "column.xlsx": (workbook(Data=[["id", "body"]]), r"row 1 has no column .*it has: id, body"),
    "index.csv": (",type,body\n0,text,Hello\n1,image,Look\n", "no column"),
    "fake.xlsx": ("text", "cannot be read"),
    "comma.json": ('[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3 is not JSON"),
    "inner.json": ('[{"text": "a"},\n{"id": 1,\n"text": b}]', "line 3 is not JSON"),
    "cut.json": ('[{"text": "a"},\n', "line 2 is not JSON"),
    "two.json": ('[{"text": "a"}]\n[{"text": "b"}]', "line 2 goes on after"),
    "nested.json": ('[{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}]", "100 levels"),
    "late.csv": ("body\nfirst\nText\nlast\n", 'no column "text"'),
    "twice.csv": ("text,text\na,b\n", 'two columns named "text"'),
    "comma.csv": ("id,text\n1,fine\n2,one, two\n", "line 3 has 3 cells"),
    "quote.tsv": ('id\ttext\n1\tfine\n2\t"open\n3\tlost\n', "line 3 .*--no-quotes"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": \n', "line 3 is not JSON"),
    "deep.jsonl": ("[" * 100_000, "line 1 is nested over"),
    "list.jsonl": ('["a"]', "line 1 is not an object"),
    "number.jsonl": ('{"text": 7}', 'line 1: "text" is of type int'),
    "windows.txt": ("Café".encode("cp1252"), "--encoding"),
    "wide.txt": ("日本語\nplain".encode("utf-16-le"), "--encoding"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "cannot be read"),
    "fake.parquet": ("text", "cannot be read"),
    "a.docx": ("text", "not of a known format"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name):
    content, message = FAULTS[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


HUGE = "a" * 10_000_001
LARGE = {
    "a.txt": lambda: "Fine.\n" + HUGE,
    "a.jsonl": lambda: json.dumps({"text": HUGE}),
    "a.json": lambda: json.dumps(["Fine.", HUGE]),
    "longer.json": lambda: json.dumps([HUGE * 3]),
    "numbers.json": lambda: '[{"x": [' + "1234567," * 3_000_000,
    "a.csv": lambda: 'text\n"' + ("a" * 999 + "\n") * 10_001,
    "a.parquet": lambda: pd.DataFrame({"text": [HUGE]}).to_parquet(),
    "a.xlsx": lambda: workbook(Data=[["text", *range(400)], [HUGE[:30_000]] * 401]),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_record_past_the_limit_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="over the limit of 10,000,000 characters"):
        read(tmp_path, name, LARGE[name]())


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz", "a.json.gz", "a.csv.gz"])
def test_refusing_a_record_of_five_gigabytes_takes_little_memory(tmp_path, name):
    content = gzip.compress(b'["') + 500 * gzip.compress(HUGE.encode())
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            read(tmp_path, name, content)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_workbook_is_refused_by_its_unpacked_size(tmp_path):
    with (
        mock.patch("ppl_models.data.workbooks.MOST_WORKBOOK_BYTES", 20_000),
        pytest.raises(InputError, match="unpacks to over the limit of 20,000 bytes"),
    ):
        read(tmp_path, "a.xlsx", workbook(Data=[["text"], [HUGE[:30_000]]]))


@given(
    st.lists(st.text('a ",]\n', min_size=1, max_size=3), min_size=1, max_size=12),
    st.integers(0, 30),
)
def test_an_array_is_read_whole_through_a_small_window(tmp_path_factory, texts, indent):
    content = json.dumps(
        [{"text": f"<{text}>"} for text in texts], separators=(" " * indent + ",", ":")
    )
    with mock.patch("ppl_models.data.json_records.MOST_CHARACTERS", 20):
        corpus = read(tmp_path_factory.mktemp("array"), "a.json", content)
    assert corpus.texts == [f"<{text}>" for text in texts]


def test_a_workbooks_errors_are_counted_and_a_text_may_begin_like_a_formula(tmp_path):
    corpus = read(tmp_path, "a.xlsx", workbook(Data=[["text"], ["#NAME?"], ["=) Nice"], [7]]))
    assert (corpus.texts, corpus.skipped) == (["=) Nice", "7"], [(0, "empty")])


def test_rows_that_stray_quotes_join_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="lines 2 to 3 .*--no-quotes"):
        read(tmp_path, "a.tsv", 'id\ttext\n1\t"Best ever\n2\tIt is 15"\n')


def test_a_folders_other_data_files_are_reported(tmp_path):
    for name in ("train.csv", "LICENSE.txt"):
        (tmp_path / name).write_text("text")
    with pytest.raises(InputError, match=r"has no documents.*train\.csv"):
        Corpus.read(tmp_path)


def test_chosen_documents_keep_their_fields_and_rows(tmp_path):
    chosen = Corpus(d for d in read(tmp_path, "a.csv", table()) if d.fields["id"] == "2")
    assert [(d.text, d.row, d.fields) for d in chosen] == [("007", 2, {"id": "2"})]


def test_unquoted_table(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\n"Hi," I said\n', no_quotes=True).texts == ['"Hi," I said']


def test_plain_text_has_a_document_on_each_line(tmp_path):
    corpus = read(tmp_path, "a.txt", "One.\r\n\r\nTwo\u2028halves.\rThree.")
    assert corpus.texts == ["One.", "Two\u2028halves.", "Three."]


def test_folder_has_a_document_in_each_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "b.TXT").write_bytes(b"Two\r\nlines.\n")
    (tmp_path / "a.txt").write_text("")
    (tmp_path / "._a.txt").write_bytes(b"\0\5")
    (tmp_path / "sub" / "c.txt.gz").write_bytes(gzip.compress(b"Packed."))
    corpus = Corpus.read(tmp_path)
    assert corpus.texts == ["Two\nlines.", "Packed."]
    assert [document.fields["file"] for document in corpus] == ["b.TXT", "sub/c.txt.gz"]
    assert corpus.skipped == [(0, "empty")]


def test_missing_texts_are_counted_and_rows_keep_their_numbers(tmp_path):
    lines = '{"id": 0}\n{"text": null}\n{"text": " "}\n{"text": "\\ud800"}\n{"text": "Kept."}\n'
    corpus = read(tmp_path, "a.jsonl", lines)
    assert [(document.row, document.text) for document in corpus] == [(4, "Kept.")]
    assert corpus.skipped_reasons == {"empty": 3, "not valid Unicode": 1}


def test_titles(tmp_path):
    corpus = read(tmp_path, "a.csv", "name,text\nT,a\n,b\n", title_field="name")
    assert [document.title for document in corpus] == ["T", ""]
    assert corpus.fingerprint == Corpus(["a", "b"], ["T", ""]).fingerprint
    assert corpus.fingerprint != Corpus(["a", "b"]).fingerprint


@pytest.mark.parametrize("dtype", [object, "string"])
def test_a_pandas_column(dtype):
    corpus = Corpus(pd.Series(["a", None, float("nan"), "b"], index=[9, 8, 7, 6], dtype=dtype))
    assert (corpus.texts, len(corpus.skipped)) == (["a", "b"], 2)


def test_text_is_kept_but_for_line_ends_outer_space_and_composition():
    assert Corpus(iter(["  e\u0301  x\r\ny\rz \n"])).texts == ["é  x\ny\nz"]


@pytest.mark.parametrize("texts", ["a.csv", pd.DataFrame({"text": ["a"]}), [{"text": "a"}], [1]])
def test_what_is_not_strings_is_refused(texts):
    with pytest.raises(InputError):
        Corpus(texts)


@given(st.lists(st.text("abc", min_size=1, max_size=3), max_size=40), st.floats(0, 1))
def test_split_is_a_partition_by_text_alone(texts, share):
    first, second = Corpus(texts).split(share, 1 - share)
    assert sorted(first.texts + second.texts) == sorted(texts)
    assert not set(first.texts) & set(second.texts)
    assert set(first.texts) <= set(Corpus(["new", *texts[::-1]]).split(share, 1 - share)[0].texts)


def test_split_sizes_follow_the_shares():
    sizes = [len(part) for part in Corpus(stories(3000)).split(80, 15, 5)]
    assert sizes == pytest.approx([2400, 450, 150], abs=70)


def test_the_demo_corpus_is_distinct_prose():
    texts = python_docs().texts
    assert len(set(texts)) == len(texts) > 150
