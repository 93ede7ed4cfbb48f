"""pandas and scikit-learn, and fields as covariates."""

import pickle
import runpy
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, planted, planted_tokenizer, save_network, stories, topic_of
from ppl_models.data.fields import number_of
from ppl_models.guides import Flow, TopDown

QUIET = {"progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_frames_other_columns_become_fields():
    frame = pd.DataFrame({"Body": ["A dog.", None, "A cat."], 7: [1.5, 2, None]}, index=[9, 9, 2])
    corpus = ppl.Corpus.from_pandas(frame, text_field="body")
    assert (corpus.texts, corpus.rows.tolist()) == (["A dog.", "A cat."], [0, 2])
    assert (corpus[0].fields, corpus.skipped) == ({"7": 1.5}, [(1, "empty")])
    with pytest.raises(ppl.InputError, match=r'no column "text" \(it has: Body, 7\)'):
        ppl.Corpus.from_pandas(frame)


@pytest.mark.parametrize("guide_class", [TopDown, Flow])
def test_embed_has_one_row_for_each_input(make_pair, guide_class):
    model, _ = make_pair()
    run = ppl.Run(model, guide_class(model, **SMALL_GUIDE))
    long = " ".join(stories(12))
    texts = pd.Series(["A dog. Why?", "", long, None, "The cat.", "A dog. Why?"], index=[5] * 6)
    found = run.embed(texts)
    assert found.shape == (6, 3)
    assert not found[[1, 3]].any()
    assert found[[0, 4, 5]] == pytest.approx(
        run.posterior(texts.iloc[[0, 4, 5]]).z_t.mean, abs=1e-5
    )
    pieces = run.posterior([long])
    weights = [model.token_count(each) for each in pieces.corpus]
    assert len(weights) > 1
    assert found[2] == pytest.approx(np.average(pieces.z_t.mean, 0, weights), abs=1e-5)
    twice = ppl.Corpus([*ppl.Corpus(["A dog. Why?"]), *ppl.Corpus(["The cat."])])  # both of row 0
    assert run.embed(twice) == pytest.approx(found[[0, 4]], abs=1e-5)
    assert (run.embed([]).shape, run.embed([""]).shape) == ((0, 3), (1, 3))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("covariates")
    decoder = save_network(folder / "decoder", "gpt2", planted_tokenizer())
    texts, names = planted(300)
    frame = pd.DataFrame({"text": texts, "place": names, "noise": np.arange(300) / 7})
    torch.manual_seed(0)
    model = ppl.HTHVAE(decoder, covariates=["place", "noise"], **SMALL)
    corpus, guide = ppl.Corpus.from_pandas(frame), TopDown(model, **SMALL_GUIDE)
    settings = {"steps": 15, "topic_steps": 120, "learning_rate": 3e-3, "valid_size": 8}
    ppl.fit(model, guide, corpus, out=folder / "run", **settings, **QUIET)
    return ppl.load(folder / "run"), corpus


@pytest.mark.slow
def test_generation_follows_a_covariate_of_a_loaded_run(trained, command):
    run, _ = trained
    for place in ("sea", "sky"):
        texts = run.generate(12, fields={"place": place, "noise": 1e9}, seed=0, max_length=20)
        assert [*map(topic_of, texts)].count(place) >= 10
    assert len({*map(topic_of, run.generate(24, seed=0, max_length=20))} - {None}) == 3
    words = ["generate", run.folder, "--max-length", 20, "--field"]
    assert topic_of(" ".join(command(*words, "place=farm")["texts"])) == "farm"
    assert 'never had the value "moon"' in command(*words, "place=moon", fails=True)
    assert "is a number or a date" in command(*words, "noise=loud", fails=True)
    assert 'no covariate "plaec"' in command(*words, "plaec=sea", fails=True)


def test_scores_are_conditional_on_the_covariates(trained):
    run, corpus = trained
    scores = run.evaluate(corpus[:1], **QUIET)
    assert (scores.estimator, scores.given) == ("ais", "noise, place")
    plain = ppl.Run(ppl.LM(run.model.options["decoder"])).evaluate(corpus[:1], **QUIET)
    with pytest.raises(ppl.InputError, match="given"):
        scores.against(plain)
    with pytest.raises(ppl.InputError, match=r'lacks the covariate "place". Its fields: none\.$'):
        run.evaluate(corpus.texts[:1])


def test_embedder_is_a_step_of_a_pipeline(trained):
    run, corpus = trained
    labels = [each.fields["place"] for each in corpus[:60]]
    pipeline = make_pipeline(ppl.Embedder(run.folder), LogisticRegression())
    frame = pd.DataFrame({"text": ["", *corpus.texts[1:60]]}, index=range(100, 160))
    assert cross_val_score(pipeline, frame, labels, cv=2).mean() > 0.9
    table = ppl.Embedder(run).set_output(transform="pandas").fit_transform(frame)
    assert (list(table), table.index[0]) == (["z_0", "z_1", "z_2"], 100)
    for each in (pipeline.fit(frame, labels)[0], ppl.Embedder(run)):
        assert pickle.loads(pickle.dumps(each)).transform(frame) == pytest.approx(table.to_numpy())


def test_embed_takes_what_any_model_takes(make_pair):
    titled, mixture = ppl.Run(*make_pair(conditional=True)), ppl.GMVAE(8, components=2, hidden=8)
    with_titles = titled.embed(ppl.Corpus(["A dog."], ["A title"]))
    assert titled.embed(["A dog."]) == pytest.approx(with_titles)
    assert len(ppl.Run(mixture, ppl.guides.GMVAEGuide(mixture)).embed(torch.zeros(5, 8))) == 5
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "prodlda.py"))
    model = example["ProdLDA"](["boat", "cow"], topics=3)
    run = ppl.Run(model, example["Guide"](model))
    assert run.embed(pd.Series(["boat", "", "cow"])).shape == (3, 3)
    assert len(ppl.Embedder(run).get_feature_names_out()) == 3
    # Its text is a factor, which has no value by which to tell the documents apart.
    laplace, both = ppl.Run(model, ppl.guides.Laplace(model)), ["boat boat", "cow cow"]
    alone = ppl.Run(model, ppl.guides.Laplace(model)).embed(both[1:])
    assert laplace.embed(both)[1:] == pytest.approx(alone)


@pytest.mark.parametrize(
    ("value", "number"),
    [
        (Decimal("1.5"), 1.5),
        (" 4 ", 4),
        (pd.Period("1970-01-02"), 86400),
        (date(1970, 1, 2), 86400),
    ],
)
def test_a_number_is_one_whatever_its_type(value, number):
    assert number_of(value) == number


def test_a_text_that_says_nothing_is_not_coherent(trained):
    run, corpus = trained
    # As many sentences as the real texts have, since the figure is for each sentence.
    junk = [" ".join([each] * 4) for each in ("by by by .", "The meets the by the .")]
    junk += [" ".join(["The cow meets the cow ."] * 9)]
    documents = [*corpus[:30], *(type(corpus[0])(t, None, corpus[0].fields) for t in junk)]
    coherence = ppl.analysis.surprise(run, documents).coherence.to_numpy()
    assert coherence[30:].max() < np.quantile(coherence[:30], 0.25)


def test_the_command_trains_resumes_and_goes_on_with_a_new_value(command, decoder, tmp_path):
    frame = pd.DataFrame({"text": stories(8), "stars": [1, 2] * 4, "day": "2020-01-31"})
    frame.to_csv(first := tmp_path / "first.csv", index=False)
    frame.assign(stars=3).to_csv(second := tmp_path / "second.csv", index=False)
    flags = ["--covariate", "stars:categorical", "--covariate", "day", "--decoder", decoder]
    words = ["train", "ht-hvae", first, "--out", tmp_path / "a", "--topic-steps", 1]
    command(*words, *flags, "--steps", 1)
    assert command(*words, "--resume", "--steps", 2)["steps"] == 2
    command(
        "train", "ht-hvae", second, "--from", tmp_path / "a", "--steps", 1, "--out", tmp_path / "b"
    )
    known = ppl.load(tmp_path / "b").model.options["covariate_values"]
    assert ([*known["stars"]["counts"]], [*known["day"]]) == (
        ["1", "2", "3"],
        ["quantiles", "missing"],
    )
    mistyped = ["train", "ht-hvae", first, "--out", tmp_path / "c", "--decoder", decoder]
    assert "Its fields: stars, day" in command(*mistyped, "--covariate", "star", fails=True)
