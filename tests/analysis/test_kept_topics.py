"""Topics are kept, given to new texts, and made of passages."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from helpers import TOPICS, planted, reader, topic_of
from ppl_models import analysis
from ppl_models.analysis import topic_model
from ppl_models.analysis.mixture import Readings
from ppl_models.analysis.stability import choose_k, fit_mixture, stability
from ppl_models.data.document import Document
from ppl_models.data.pieces import PASSAGE_BYTES, passages_of

pytestmark = pytest.mark.filterwarnings("ignore:.*had nothing that the model can read")
TEXTS, NAMES = planted(150)
NEW, NEW_NAMES = planted(40, seed=1)


@pytest.fixture
def run(make_pair):
    return ppl.Run(make_pair()[0], reader)


@pytest.fixture
def found(run):
    return analysis.topics(run, TEXTS, 3, stop_words=["Meets"])


def test_new_texts_get_the_same_topics_whatever_comes_with_them(found):
    numbers = dict(zip(NAMES, found.labels, strict=True))
    assigned = found.assign(NEW)
    assert assigned.argmax(1).tolist() == [numbers[name] for name in NEW_NAMES]
    assert found.assign(NEW[3:4]) == pytest.approx(assigned[3:4])
    assert found.assign(TEXTS) == pytest.approx(found.probabilities)
    with_gaps = found.assign(["", NEW[0], None, " \n"])
    assert np.isnan(with_gaps).all(1).tolist() == [True, False, True, True]
    assert found.assign([]).shape == (0, 3) and np.isnan(found.assign([""])).all()


def test_saved_and_pickled_topics_are_the_same(found, run, tmp_path):
    named = found.rename({0: "delays <é>"})
    assert named.names[0] == "delays <é>" != found.names[0] and "delays" in repr(named)
    named.save(file := tmp_path / "topics.json")
    assert file.stat().st_size < 5000 and "meets the" not in file.read_text(encoding="utf-8")
    for kept in (analysis.Topics.load(file, run), pickle.loads(pickle.dumps(named))):
        pd.testing.assert_frame_equal(kept.table, named.table)
        assert np.array_equal(kept.assign(NEW), found.assign(NEW))
        assert "delays &lt;é&gt;" in kept._repr_html_()
    with pytest.raises(ppl.InputError, match="exists"):
        found.save(file)
    with pytest.raises(ppl.InputError, match=r"topics\.on\(corpus\)"):
        analysis.effects(analysis.Topics.load(file, run), "kind")
    for names in ({3: "a"}, {0: ""}, ["a"]):
        with pytest.raises(ppl.InputError):
            found.rename(names)


def test_only_their_own_run_takes_them(make_pair, tmp_path):
    run = ppl.Run(*make_pair(shaken=True))
    (found := analysis.topics(run, TEXTS[:12], 2)).save(file := tmp_path / "topics.json")
    run.save(tmp_path / "run")
    kept = analysis.Topics.load(file, ppl.load(tmp_path / "run"))
    assert kept.assign(TEXTS[:12]) == pytest.approx(found.probabilities)
    other, corpus = ppl.Run(*make_pair()), ppl.Corpus(TEXTS[:12])
    with torch.no_grad():
        next(run.guide.parameters()).add_(1e-3)
    for use in (
        lambda: analysis.Topics.load(file, other),
        lambda: analysis.contrast(other, corpus, "kind", "a", topics=kept),
        lambda: found.assign(NEW),
    ):
        with pytest.raises(ppl.InputError, match="different run"):
            use()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: stored | {"format": 2}, "newer"),
        (lambda stored: stored | {"topics": stored["topics"][:2]}, "not those of 2 topics"),
        (lambda stored: stored | {"seed": "a"}, "seed"),
        (lambda stored: [stored], "as saved topics"),
    ],
)
def test_a_damaged_file_is_named(found, run, tmp_path, change, cause):
    found.save(file := tmp_path / "topics.json")
    file.write_text(json.dumps(change(json.loads(file.read_text(encoding="utf-8")))))
    with pytest.raises(ppl.InputError, match=cause):
        analysis.Topics.load(file, run)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_existing_topics_are_not_fitted_again(found, run, tmp_path, monkeypatch):
    monkeypatch.delattr(topic_model, "fit_mixture")
    frame = pd.DataFrame({"text": NEW, "kind": NEW_NAMES, "day": range(40)})
    corpus, named = ppl.Corpus.from_pandas(frame), found.rename({found.labels[0]: "mine"})
    contrast = analysis.contrast(run, corpus, "kind", np.array(NAMES[:1]), topics=named)
    assert contrast.verdict.startswith("It has more of: mine (100% against 0%)")
    shares = named.shares("day", bins=2, corpus=corpus).groupby("topic").share.mean()
    assert shares.to_numpy() == pytest.approx(found.assign(NEW).mean(0))
    tables = analysis.report(run, corpus, tmp_path / "a.html", topics=named, decoded=2).tables
    assert tables["topics"]["name"].tolist() == named.names
    assert tables["contrasts"].a.nunique() == 3


def test_a_table_with_empty_rows_stays_in_line(found, run):
    frame = pd.DataFrame({"text": [None, *TEXTS[:70], "", *TEXTS[70:], " "]})
    own = analysis.topics(run, ppl.Corpus.from_pandas(frame), 3)
    assert np.flatnonzero(own.labels < 0).tolist() == [0, 71, 152]
    assert own.labels[own.labels >= 0].tolist() == found.labels.tolist()
    assert own.table.share.to_numpy() == pytest.approx(found.table.share.to_numpy())
    assert own.rows.tolist() == [*range(153)] and 71 not in own.passages.row.tolist()


def test_a_long_document_has_the_shares_of_its_passages(found, run):
    sea, sky = ([t for t, n in zip(TEXTS, NAMES, strict=True) if n == e] for e in ("sea", "sky"))
    parts = " ".join(sea[:30]), " ".join(sky[:10])
    own = found.on([TEXTS[0], long := "\n".join(parts)])
    numbers = dict(zip(NAMES, found.labels, strict=True))
    assert own.probabilities[1, numbers["sky"]] == pytest.approx(
        len(parts[1]) / len(long), abs=0.03
    )
    passages = own.passages.query("row == 1")
    assert [*passages] == ["row", "start", "end", "topic", "probability"]
    texts = [long[start:end] for start, end in zip(passages.start, passages.end, strict=True)]
    assert " ".join(texts).split() == long.split()
    assert np.mean([numbers[topic_of(each)] for each in texts] == passages.topic) > 0.95
    assert analysis.topics(run, [long], 2).k == 2


@given(st.lists(st.sampled_from(["Word. ", "é" * 700, "\n", "語。" * 90, " a"]), max_size=30))
def test_passages_cover_any_text(parts):
    text = "".join(parts).strip()
    found = passages_of(Document(text))
    assert all(text[start:].startswith(each.text) for start, each in found)
    assert all(0 < len(each.text.encode()) <= PASSAGE_BYTES for _, each in found)
    assert "".join("".join(each.text for _, each in found).split()) == "".join(text.split())


def test_a_passage_ends_with_its_paragraph():
    first, second = ("Here is a sentence. " * count for count in (50, 90))
    found = passages_of(Document(f"{first}\n{second}".strip()))
    assert [each.text for _, each in found] == [first.strip(), second.strip()]


def test_copies_count_once(run):
    once = analysis.topics(run, TEXTS)
    often = analysis.topics(run, [TEXTS[0], *TEXTS, *TEXTS[:5] * 40])
    assert (often.k, often.held_out) == (once.k, pytest.approx(once.held_out))
    assert adjusted_rand_score(once.labels, often.labels[1:151]) == 1
    assert {*map(tuple, often.table.words)} == {*map(tuple, once.table.words)}
    same = analysis.topics(run, [TEXTS[0]] * 30)
    assert same.k == 1 and same.probabilities == pytest.approx(1)
    assert {*same.table.words[0]} & {*TOPICS[NAMES[0]]}


def test_the_number_of_topics_stops_where_they_cease_to_recur():
    """Five groups, each a sphere that more Gaussians fit better, but not in any one way."""
    random, groups = np.random.default_rng(0), np.arange(1000) % 5
    turns = 4 * np.linalg.qr(random.normal(size=(5, 16, 3))).Q.mT
    sphere = (each := random.normal(size=(1000, 3))) / np.linalg.norm(each, axis=1, keepdims=True)
    x = 6 * random.normal(size=(5, 16))[groups] + 2 * np.einsum("na,nab->nb", sphere, turns[groups])
    readings = Readings(x + random.normal(size=x.shape), np.ones((1000, 1)), np.ones(16))
    k, held_out = choose_k(readings, seed=0)
    assert 5 <= k <= 7 < max(held_out, key=held_out.get)
    for k, (low, high) in {5: (0.95, 1), 12: (0, 0.8)}.items():
        mixture, refits = fit_mixture(readings, k, seed=0)
        labels = mixture.probabilities(readings).argmax(1)
        assert low <= stability(labels, refits, k).mean() <= high


def test_stability_is_the_jaccard_index_with_the_best_match():
    refits = [np.array([1, 1, 0, 0, 0]), np.array([0, 0, 0, 1, 1])]
    assert stability(np.array([0, 0, 0, 1, 1]), refits, 2) == pytest.approx([5 / 6, 5 / 6])


def test_new_documents_are_measured_against_the_reference(run):
    known = [text for text, name in zip(TEXTS, NAMES, strict=True) if name != "sky"]
    new = [text for text, name in zip(NEW, NEW_NAMES, strict=True) if name == "sky"]
    usual = NEW[NEW_NAMES.index("sea")]
    scores = analysis.outliers(run, [usual, *new], reference=known).table.score
    assert scores[0] < 4 < scores[1:].min()
    alone = analysis.outliers(run, new[:1], reference=ppl.Corpus(known)).table.score
    assert alone[0] == pytest.approx(scores[1])
