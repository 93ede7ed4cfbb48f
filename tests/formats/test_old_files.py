"""What any release has stored opens in this one. Never make these archives again."""

import json
import shutil
from pathlib import Path

import pytest
from formats import stored

import ppl_models as ppl
from ppl_models.run.registry import installed_names
from ppl_models.run.storage import FORMAT

EXPECTED = {
    version: json.loads((stored.HERE / f"format-{version}.json").read_text())
    for version in range(1, FORMAT + 1)
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for version in EXPECTED:
        archive = stored.HERE / f"format-{version}.tar.xz"
        shutil.unpack_archive(archive, folder / str(version), filter="data")
    return folder


def test_every_kind_of_model_has_a_stored_run():
    assert {*installed_names("model")} - {"linear-gaussian"} <= {
        name for figures in EXPECTED.values() for name in figures
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_format_1_keeps_punkt_and_counts_as_trained(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked / "1")
    run, text = ppl.load("flow"), "It was Jan. 5 then."
    assert run.model.collate([text]).sentences == [["It was Jan.", "5 then."]]
    assert ppl.Corpus.read("corpus.h5").origin.splitter == "punkt"
    corpus = ppl.Corpus.read("texts.jsonl")
    for each in (run, ppl.load("seq2seq")):
        again = ppl.fit(each.model, each.guide, corpus, steps=3, progress=False)
        assert not again.settings["decisions"]["is_new"]
    run.save(tmp_path)
    assert ppl.load(tmp_path).model.collate([text]).sentences == [["It was Jan.", "5 then."]]


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in EXPECTED for name in EXPECTED[v]])
def test_it_gives_its_numbers_and_a_run_resumes(unpacked, monkeypatch, command, version, name):
    monkeypatch.chdir(unpacked / str(version))
    found = stored.figures(name)
    for figure, wanted in EXPECTED[version][name].items():
        near = wanted if isinstance(wanted, str) else pytest.approx(wanted, rel=1e-4, abs=1e-5)
        assert found[figure] == near, figure
    if name in stored.RUNS:
        copy, (kind, data, *_) = shutil.copytree(name, f"{name} again"), stored.RUNS[name].split()
        assert command("train", kind, data, "--out", copy, "--resume", "--steps", 3)["steps"] == 3
        before, after = (ppl.load(Path(each)).history for each in (name, copy))
        assert after[: len(before)] == before


def test_stored_topics_give_their_numbers(unpacked):
    run, corpus = ppl.load(unpacked / "3/flow"), ppl.Corpus.read(unpacked / "3/texts.jsonl")
    topics = ppl.analysis.Topics.load(stored.HERE / "topics-format-1.json", run)
    assert topics.names[0] == "the first"
    shares = topics.assign(corpus.texts[:4])[:, 0]
    assert shares == pytest.approx([0.63461, 0.60158, 0.61735, 0.61018], abs=1e-4)
