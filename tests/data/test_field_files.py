"""Files as benchmarks and data sets come."""

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl
from helpers import blobs, stories
from ppl_models.guides import GMVAEGuide

TEXTS = [
    "the soup was hot .",
    '" great , " we said .',
    "we left early , and sad .",
    "never again !",
]
LABELS = ["3", "1", "3", "2"]


def table(separator, quoted=True, labels=LABELS):
    cells = ['"' + text.replace('"', '""') + '"' for text in TEXTS] if quoted else TEXTS
    return "".join(f"{label}{separator}{cell}\n" for label, cell in zip(labels, cells, strict=True))


def read(folder, name, content, **options):
    (folder / name).write_text(content)
    return ppl.Corpus.read(folder / name, **options)


HEADLESS = {
    "a.csv": table(","),
    "semicolons.csv": table(";"),
    "a.tsv": table("\t"),
    "tabs.txt": table("\t", quoted=False),
    "commas.txt": table(","),
    "bars.txt": table("|"),
    "fasttext.txt": table(" ", quoted=False, labels=[f"__label__{each}" for each in LABELS]),
}


@pytest.mark.parametrize("name", HEADLESS)
def test_a_table_with_no_header_is_named_as_that_and_then_read(tmp_path, name):
    for options in ({}, {"text_field": "3"}, {"text_field": "2"}, {"text_field": "1"}):
        with pytest.raises(ppl.InputError, match="--no-header"):
            read(tmp_path, name, HEADLESS[name], **options)
    for options in ({}, {"text_field": "2"}, {"text_field": 2}):
        corpus = read(tmp_path, name, HEADLESS[name], no_header=True, **options)
        assert corpus.texts == TEXTS
        assert [each.fields["1"].removeprefix("__label__") for each in corpus] == LABELS


def test_a_label_is_not_taken_for_a_header_or_a_text(tmp_path):
    for content, options, message in [
        (table(",", labels=["pos", "neg", "pos", "neg"]), {"text_field": "pos"}, "is a value"),
        (table(","), {"no_header": True, "text_field": 1}, "holds numbers"),
        (table(","), {"no_header": True, "text_field": 0}, "count from 1"),
        (table(",", labels=TEXTS[::3] * 2), {"no_header": True}, "which column"),
        (table(",") + "2,one, two\n", {"no_header": True}, "line 5 has 3 cells"),
    ]:
        with pytest.raises(ppl.InputError, match=message):
            read(tmp_path, "a.csv", content, **options)
    assert read(tmp_path, "a.csv", "0,1\n" + table(","), text_field="1").texts == TEXTS  # pandas'


def test_a_txt_file_is_a_table_or_whole_lines_as_the_user_says(tmp_path):
    content = HEADLESS["tabs.txt"]
    with pytest.raises(ppl.InputError, match=r"looks like a table.*tab.*--whole-lines"):
        read(tmp_path, "a.txt", content)
    assert read(tmp_path, "a.txt", content, whole_lines=True).texts == content.splitlines()
    assert read(tmp_path, "a.txt", "stars\tText\n" + table("\t")).texts == TEXTS
    assert read(tmp_path, "a.txt", table(":"), separator=":", no_header=True).texts == TEXTS


@pytest.mark.parametrize(
    "lines",
    [["Yes, we did.", "No, never."], ["\tIndented.", "\tAgain."], ["1,000 came.", "2,500 left."]],
)
def test_prose_is_not_taken_for_a_table(tmp_path, lines):
    assert read(tmp_path, "a.txt", "\n".join(lines)).texts == [line.strip() for line in lines]


def test_a_folder_accounts_for_every_file(tmp_path):
    (posts := tmp_path / "posts" / "sci.space").mkdir(parents=True)
    for name, text in {"101": "One.", "102.3": "Two.", "z.txt": "Three.", "a.pdf": "%PDF"}.items():
        (posts / name).write_text(text)
    (posts.parent / "README.txt").write_text("About these posts.")
    (posts.parent / "more").symlink_to(posts)
    corpus = ppl.Corpus.read(posts.parent)
    assert [(each.row, each.text) for each in corpus] == [(0, "One."), (1, "Two."), (2, "Three.")]
    assert [skip.reason.split()[1] for skip in corpus.skipped] == ["README", "link", "in"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["read", "pandas", "prepared"])
def test_the_command_scores_the_column_that_a_run_trained_on(
    make_pair, tmp_path, decoder, command, way
):
    frame = pd.DataFrame({"text": "A summary.", "body": stories(8), "name": "A dog"})
    frame.to_csv(data := tmp_path / "a.csv", index=False)
    corpus = ppl.Corpus.read(data, text_field="body", title_field="name")
    if way == "prepared":
        flags = ["--text-field", "body", "--title-field", "name", "--decoder", decoder]
        command("prepare", data, *flags, "--out", tmp_path / "a.h5")
    given = ppl.Corpus.read(tmp_path / "a.h5") if way == "prepared" else corpus
    given = ppl.Corpus(frame.body, frame.name) if way == "pandas" else given
    train = ppl.Corpus(each for each in given.split(1, 0)[0] if each.row)
    run = ppl.fit(*make_pair(ppl.LM, conditional=True), train, steps=1, out=tmp_path / "run")
    wanted = pytest.approx(run.evaluate(corpus).perplexity)
    assert command("evaluate", tmp_path / "run", data)["perplexity"] == wanted
    frame.drop(columns="text").rename(columns={"body": "text"}).to_csv(data, index=False)
    assert command("evaluate", tmp_path / "run", data)["perplexity"] == wanted


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "json", "jsonl", "parquet", "xlsx", "npy"])
def test_an_empty_file_is_named_before_a_network_is_loaded(tmp_path, command, suffix):
    (file := tmp_path / f"a.{suffix}").touch()
    words = ["gmvae", file] if suffix == "npy" else ["lm", file, "--decoder", tmp_path / "none"]
    assert f"{file} is empty" in command("train", *words, "--out", tmp_path / "run", fails=True)


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "text\n"), ("a.json", "[]"), ("a.txt", " \n")]
)
def test_a_file_with_no_record_is_empty_too(tmp_path, name, content):
    with pytest.raises(ppl.InputError, match="is empty"):
        read(tmp_path, name, content)


def test_a_data_set_is_refused_with_its_columns_and_is_not_read():
    class Dataset:
        column_names = ("body", "label")

        def __iter__(self):
            raise AssertionError

    endless = ({"body": "A text.", "label": 1} for _ in iter(int, 1))
    for given in (Dataset(), endless, pd.DataFrame({"body": [], "label": []})):
        with pytest.raises(ppl.InputError, match=r"column.*body, label|body, label.*column"):
            ppl.Corpus(given)


def test_every_row_of_a_matrix_is_checked_before_training_and_resuming(tmp_path):
    x, model = blobs(5000)[0].numpy(), ppl.GMVAE(8, hidden=8, components=2)
    pair, settings = (model, GMVAEGuide(model)), {"out": tmp_path, "progress": False}
    broken, changed = x.copy(), x.copy()
    broken[4998, 3], changed[4998, 3] = np.nan, 0
    with pytest.raises(ppl.InputError, match="Row 4,998 of the vectors holds NaN"):
        ppl.fit(*pair, broken, steps=1, **settings)
    assert not model.started
    ppl.fit(*pair, x, steps=1, **settings)
    with pytest.raises(ppl.InputError, match="training data was"):
        ppl.fit(*pair, changed, steps=2, resume=True, **settings)


@pytest.mark.parametrize(
    "line",
    ["{text},pos", '"very good";{text}', "très,{text}", "{text} ||| pos", '{{"text": "{text}"}}'],
)
def test_other_rows_in_a_text_file_are_not_read_as_texts(tmp_path, line):
    content = "\n".join(line.format(text=text) for text in stories(5))
    with pytest.raises(ppl.InputError, match="looks like"):
        read(tmp_path, "a.txt", content)


def test_a_column_that_is_asked_for_is_found_or_missed_aloud(tmp_path):
    content = "\n".join(f"very good; {text}" for text in stories(5))
    assert read(tmp_path, "a.txt", content, no_header=True).texts == stories(5)
    with pytest.raises(ppl.InputError, match="shows no columns"):
        read(tmp_path, "b.txt", "\n".join(stories(5)), text_field=2)
    with pytest.raises(ppl.InputError, match="holds labels"):
        read(tmp_path, "c.csv", table(",", labels=["pos", "neg"] * 2), text_field=1, no_header=True)


def test_cells_that_look_like_code(tmp_path):
    cells = ["'-ish' is a suffix.", str(np.array(["It rose.", "It's gone."])), "[]", "['a'] and b"]
    corpus = read(tmp_path, "a.csv", pd.DataFrame({"text": cells}).to_csv())
    assert corpus.texts == [cells[0], "It rose. It's gone.", cells[3]]
    assert (corpus[1].breaks, len(corpus.skipped)) == ((8,), 1)
    assert ppl.Corpus([["Yes.", "No.", "Why?"]]).texts == ["Yes. No. Why?"]
    with pytest.raises(ppl.InputError, match="list of words"):
        ppl.Corpus([["we", "left", "."]])


def test_a_binary_file_in_a_folder_is_counted_as_skipped(tmp_path):
    (tmp_path / "a.txt").write_text("A text.")
    (tmp_path / "program").write_bytes(b"ELF" + bytes(20))
    assert ppl.Corpus.read(tmp_path).skipped_reasons == {"not text": 1}
