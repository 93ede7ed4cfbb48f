"""`Embedder` keeps scikit-learn's rules."""

import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks, get_tags

import ppl_models as ppl
from helpers import stories
from ppl_models.run.storage import StoredRun

TEXTS = stories(12)


@pytest.fixture
def folder(make_pair, tmp_path):
    ppl.Run(*make_pair(shaken=True)).save(tmp_path / "run")
    return str(tmp_path / "run")


class OnSpelledNumbers(ppl.Embedder):
    """scikit-learn's checks give only matrices of numbers, so this spells each row as a text."""

    def transform(self, X):
        return super().transform([" ".join(f"{x:.1f}" for x in row[:2]) for row in np.asarray(X)])

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = False, True
        return tags


@pytest.mark.slow
def test_it_passes_scikit_learns_checks(folder):
    results = estimator_checks.check_estimator(OnSpelledNumbers(folder), on_fail=None, on_skip=None)
    failed = {
        each["check_name"]: each["exception"] for each in results if each["status"] == "failed"
    }
    failed.pop("check_estimator_sparse_tag")  # it asks `fit`, which reads nothing, for an error
    assert failed == {}
    assert sum(each["status"] == "passed" for each in results) >= 25
    for check in ("set_output_transform", "set_output_transform_pandas"):
        getattr(estimator_checks, f"check_{check}")("Embedder", OnSpelledNumbers(folder))


def test_its_tags_say_that_it_takes_texts_and_needs_no_fit(folder):
    tags = get_tags(ppl.Embedder(folder))
    assert tags.input_tags.string and tags.input_tags.one_d_array
    assert not (tags.requires_fit or tags.input_tags.two_d_array)


def test_a_clone_has_its_own_output_configuration(folder):
    first = ppl.Embedder(ppl.load(folder), seed=3).set_output(transform="pandas")
    second = clone(first)
    assert (second.run, second.seed) == (first.run, 3)
    assert isinstance(second.transform(TEXTS), pd.DataFrame)
    second.set_output(transform="default")
    assert isinstance(second.transform(TEXTS), np.ndarray)
    assert isinstance(first.transform(TEXTS), pd.DataFrame)


def test_a_search_loads_each_run_once(folder, make_pair, tmp_path):
    ppl.Run(*make_pair(global_dim=5)).save(other := tmp_path / "other")
    pipeline = make_pipeline(embedder := ppl.Embedder(folder), LogisticRegression())
    search = GridSearchCV(pipeline, {"embedder__run": [folder, other]}, cv=3, error_score="raise")
    with mock.patch.object(StoredRun, "build", autospec=True, side_effect=StoredRun.build) as build:
        search.fit(TEXTS, [0, 1] * 6)
        assert embedder.transform(TEXTS).shape == (12, 3)
        embedder.run = other
        assert embedder.transform(TEXTS).shape == (12, 5)
    assert build.call_count == 2


def test_a_pickle_of_a_folders_embedder_holds_no_weights(folder):
    embedder = ppl.Embedder(folder)
    vectors = embedder.transform(TEXTS)
    assert len(stored := pickle.dumps(embedder)) < 1000
    assert np.array_equal(pickle.loads(stored).transform(TEXTS), vectors)
