import copy
import gc
import pickle

import h5py
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import same_weights, snapshot, stories
from ppl_models.cli.main import main
from ppl_models.data.document import Document

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


@pytest.fixture(scope="module")
def files(tmp_path_factory, decoder):
    """Several blocks of documents, with some to skip among them."""
    folder, texts = tmp_path_factory.mktemp("prepared"), stories(1200)
    texts[3], texts[700] = "", "A long one. " * 200
    frame = pd.DataFrame({"text": texts, "name": [text[:5] for text in texts], "n": range(1200)})
    frame.to_json(source := folder / "a.jsonl", orient="records", lines=True)
    flags = ["--decoder", decoder, "--title-field", "name", "--split", "8,1,1", "--skip-long"]
    assert main(["prepare", str(source), "--out", str(folder / "a.h5"), *flags]) == 0
    return source, folder / "a.h5"


@pytest.fixture(scope="module")
def both(files, decoder):
    model = ppl.LM(decoder, conditional=True)
    return model.keep(
        ppl.Corpus.read(files[0], title_field="name"), skip_long=True
    ), ppl.Corpus.read(files[1])


def contents(corpus):
    return [(d, [[a.tolist() for a in each] for each in d.encodings.values()]) for d in corpus]


def test_it_holds_what_its_source_does(files, both):
    read, stored = both
    assert contents(stored) == contents(read)
    assert [skip.row for skip in stored.skipped] == [3, 700]
    assert (stored.skipped, stored.fingerprint) == (read.skipped, read.fingerprint)
    for name, part, again in zip(
        ("train", "valid", "test"), read.split(8, 1, 1), stored.split(8, 1, 1), strict=True
    ):
        assert list(ppl.Corpus.read(files[1], part=name)) == list(part) == list(again)


@given(st.slices(1198), st.lists(st.integers(-1198, 1197), max_size=5))
def test_it_is_indexed_like_a_list(both, some, places):
    read, stored = both
    assert contents(stored[some]) == contents(read[some])
    assert contents(stored.take(places)) == contents(stored[at] for at in places)
    assert contents(stored.take(places)) == contents(read[at] for at in places)


def test_it_can_be_copied_and_pickled(both):
    read, stored = (corpus[:3] for corpus in both)
    assert list(copy.deepcopy(stored)) == list(pickle.loads(pickle.dumps(stored))) == list(read)


def test_training_holds_few_of_its_documents_and_ends_as_from_the_source(both, make_pair):
    def alive():
        return sum(type(each) is Document for each in gc.get_objects())

    def train(corpus, *callbacks):
        pair = make_pair(conditional=True)
        ppl.fit(*pair, corpus, steps=1, topic_steps=1, callbacks=callbacks, progress=False)
        return snapshot(pair[0])

    wanted, counts, before = train(both[0]), [], alive()
    assert same_weights(train(both[1], lambda _: counts.append(alive() - before)), wanted)
    assert max(counts) < 100


def test_a_reader_keeps_its_file_when_another_takes_the_name(files, tmp_path, decoder, command):
    out = tmp_path / "b.h5"
    out.write_bytes(files[1].read_bytes())
    corpus = ppl.Corpus.read(out)
    made = command(
        "prepare", files[1], "--part", "test", "--out", out, "--overwrite", "--decoder", decoder
    )
    assert len(ppl.Corpus.read(out)) == made["documents"] < 200
    assert corpus.texts == ppl.Corpus.read(files[1]).texts


def test_damage_is_reported_when_it_is_met(files, tmp_path):
    (out := tmp_path / "b.h5").write_bytes(files[1].read_bytes())
    with h5py.File(out, "r+") as file:
        file["documents"][900] = '["cut'
    with pytest.raises(ppl.InputError, match=r"b\.h5 is damaged"):
        list(ppl.Corpus.read(out))


def test_a_newer_format_is_refused(files, tmp_path):
    (out := tmp_path / "b.h5").write_bytes(files[1].read_bytes())
    with h5py.File(out, "r+") as file:
        file.attrs["format"] += 1
    with pytest.raises(ppl.InputError, match="newer ppl-models"):
        ppl.Corpus.read(out)
