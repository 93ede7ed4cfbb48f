"""Topics, contrasts and outliers, on texts whose topics are planted and a guide that reads them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from helpers import TOPICS, planted, reader
from ppl_models import analysis
from ppl_models.analysis.contrast import differences
from ppl_models.analysis.group_shares import Shares
from ppl_models.analysis.mixture import Mixture, Readings
from ppl_models.analysis.stability import choose_k, fit_mixture
from ppl_models.analysis.vocabulary import Vocabulary

TEXTS, NAMES = planted(150)


@pytest.fixture
def run(make_pair):
    return ppl.Run(make_pair()[0], reader)


def test_the_planted_topics_are_found_counted_and_named(run):
    with pytest.warns(UserWarning, match="1 of 153 texts had nothing"):
        found = analysis.topics(run, [*TEXTS, "", "Nothing of note.", " ".join([TEXTS[0]] * 9)])
    assert found.k == 3
    labels = found.labels
    assert labels[150] == -1 and np.isnan(found.probabilities[150]).all()
    assert (found.table.stability > 0.9).all()
    assert adjusted_rand_score(NAMES, labels[:150]) == 1
    assert labels[-1] == labels[0]
    for topic, row in found.table.iterrows():
        (name,) = {NAMES[at] for at in row.examples if at < 150}
        assert sorted(row.words[:4]) == sorted(TOPICS[name])
        assert row.share == pytest.approx(NAMES.count(name) / 150, abs=0.02)
        assert found.probabilities[151, topic] == pytest.approx(row.share, abs=0.1)
        corner = found.model.component(topic).mean.argmax()
        assert corner == [*TOPICS].index(name)
    assert len(found.generate(0, 2, seed=0, max_length=3)) == 2
    with pytest.raises(ppl.InputError, match="k is a whole number"):
        analysis.topics(run, TEXTS[:3], 4)


def test_a_mixture_prior_gives_its_own_components(make_pair, tmp_path):
    run = ppl.Run(make_pair(clusters=4)[0], reader)
    found = analysis.topics(run, TEXTS[:6])
    assert found.probabilities == pytest.approx(run.clusters(TEXTS[:6]).numpy(), abs=1e-5)
    found.save(tmp_path / "a.json")
    kept = analysis.Topics.load(tmp_path / "a.json", run)
    assert kept.assign(TEXTS[2:6]) == pytest.approx(found.probabilities[2:])
    assert len(kept.generate(3, max_length=2)) == 1
    assert analysis.topics(run, TEXTS[:6], 2).k == 2


def test_the_mixture_is_that_of_the_latents_and_not_of_their_noisy_readings():
    random, size = np.random.default_rng(0), 4000
    means, covariance = np.array([[-3.0, 0], [3, 1]]), np.array([[1, 0.6], [0.6, 0.8]])
    z = means[(random.random(size) < 0.3) * 1] + random.multivariate_normal(
        [0, 0], covariance, size
    )
    precision = random.choice([0.2, 3.0], (size, 1))
    x = z + random.normal(size=z.shape) / np.sqrt(precision)
    readings = Readings(x, precision, np.ones(2))
    found, _ = fit_mixture(readings, 2, seed=0)
    order = found.means[:, 0].argsort()
    assert found.means[order] == pytest.approx(means, abs=0.12)
    assert found.covariance == pytest.approx(covariance, abs=0.12)
    assert found.shares[order] == pytest.approx([0.7, 0.3], abs=0.03)
    assert choose_k(readings, seed=0)[0] == 2
    wanted = [stats.multivariate_normal(m, covariance + np.eye(2) / precision[0]) for m in means]
    densities = np.array([each.pdf(x[0]) for each in wanted]) * [0.7, 0.3]
    true = Mixture(np.array([0.7, 0.3]), means, covariance)
    assert true.probabilities(readings)[0] == pytest.approx(densities / densities.sum())


def test_a_topic_is_named_by_whole_words_and_phrases():
    filler = [
        f"It is {word}, isn't it?" for word in ["red", "green", "blue", "pink", "grey", "tall"] * 9
    ]
    texts = [*["We see a black hole in $\\mathbb{R}^3$, near the naïve quasar."] * 5, *filler]
    words = Vocabulary.of(texts).marking(np.arange(len(texts)) < 5, 10)
    assert sorted(words) == ["black hole", "naïve quasar", "near"]


def test_no_words_differ_between_random_groups(run):
    random = np.random.default_rng(0)
    words = ["".join(random.choice([*"bcdfgkmpqvxz"], 4)) for _ in range(300)]
    texts = [f"{text} {', '.join(random.choice(words, 30))}." for text in TEXTS]
    frame = pd.DataFrame({"text": texts, "side": random.integers(2, size=len(texts))})
    assert analysis.contrast(run, ppl.Corpus.from_pandas(frame), by="side", a=0, k=3).words.empty


def test_a_contrast_and_shares_along_a_date(run):
    frame = pd.DataFrame({"text": TEXTS, "port": [name == "sea" for name in NAMES]})
    frame["day"] = [f"2020-0{1 + 5 * each}-{at % 28 + 1:02}" for at, each in enumerate(frame.port)]
    corpus = ppl.Corpus.from_pandas(frame)
    found = analysis.contrast(run, corpus, by="port", a="true", b=False, k=3)
    sea = found.table.loc[found.table.difference.idxmax()]
    assert sea.difference == pytest.approx(1, abs=0.01)
    assert 0.9 < sea.low < sea.difference <= sea.high
    assert {*found.words.query("difference > 0").word} == {*TOPICS["sea"]}
    shares = found.topics.shares("day", bins=4).query("topic == @sea.name")
    assert shares.share.tolist()[::3] == pytest.approx([0, 1], abs=0.05)
    assert shares["at"].iloc[0].month == 1
    for plot, *given_ in (
        (analysis.plot_shares, found.topics, "day"),
        (analysis.plot_contrast, found),
    ):
        plot(*given_, ax=Figure().subplots()).figure.draw_without_rendering()
    for cause, options in {
        "Its values: False, True": {"by": "port", "a": "maybe"},
        "they have: port, day": {"by": "town", "a": 1},
        "none in common": {"by": "port", "a": True, "b": [True, False]},
    }.items():
        with pytest.raises(ppl.InputError, match=cause):
            analysis.contrast(run, corpus, **options)
    with pytest.raises(ppl.InputError, match="no number and no date"):
        found.topics.shares("port")


@pytest.mark.parametrize("sharpness", [0.05, 2.0])
def test_intervals_cover_the_difference_between_the_documents_own_topics(sharpness):
    """Each document's topic is a draw from its probabilities, so both kinds of error are there."""
    random, held, is_a = np.random.default_rng(0), [], np.arange(160) < 80
    centres = np.array([[0.5, 0.3, 0.2], [0.3, 0.3, 0.4]])
    for _ in range(300):
        each = np.concatenate([random.dirichlet(sharpness * c, 80) for c in centres])
        shares = Shares(each, each * (1 - each), np.arange(160))
        table, own = differences(shares, is_a, ~is_a), random.multinomial(1, each)
        true, realised = centres[0] - centres[1], own[is_a].mean(0) - own[~is_a].mean(0)
        held.append([(table.low <= t) & (t <= table.high) for t in (true, realised)])
    of_the_population, of_these_documents = np.mean(held, (0, 2))
    assert 0.93 < of_the_population < (0.975 if sharpness < 1 else 1.01)
    assert of_these_documents > 0.95


def test_each_outlier_has_its_reason_and_its_evidence(run):
    foreign = "The cow meets the barn by the hay ."
    odd = {
        "wording": "Qwfp arst zxcv neio luyj .",
        "repetition": " ".join(["The boat meets the rope by the wave ."] * 30),
        "sentence": [
            "The moon meets a star .",
            foreign,
            "A comet by the moon .",
            "A star , a comet .",
        ],
    }
    found = analysis.outliers(run, [*TEXTS, *odd.values()])
    table = found.table
    assert table.row.tolist() == [*range(153)]
    assert table.reason.tolist()[150:152] == ["wording", "repetition"]
    assert table.score[150:152].min() > table.score[:150].max()
    assert found.verdict.startswith("Among the 153 documents that we searched")  # maybe a sample
    assert table.evidence[150].startswith("qwfp, arst")
    assert table.evidence[151].endswith("30 times")
    assert found.sentences.loc[152].nlargest(1, "score").text.item() == foreign


def test_stop_words_do_not_hide_strange_ones(run, monkeypatch):
    monkeypatch.setattr(run.model.decoder, "topics", None)  # so that only this corpus counts
    texts = [
        *TEXTS,
        "Qwfp arst neio .",
        "The zxcv meets the hjkl by the luyt .",
        "Mnbv meets poiu .",
    ]
    scores = analysis.outliers(run, [*texts, "The wsxc meets by the edcv ."]).scores.wording
    assert scores[153] == pytest.approx(scores[152])
    assert scores[150:].min() > scores[:150].max()


def test_a_subject_of_its_own_stands_out(run):
    mixed = "The boat meets the cow by the hay . The rope meets the barn by the wave ."
    scores = analysis.outliers(run, [*TEXTS, mixed]).scores.subject
    assert scores.idxmax() == 150
    assert scores.max() > 4


@given(st.lists(st.text(max_size=12), min_size=2, max_size=4))
def test_any_texts_have_a_vocabulary(texts):
    vocabulary = Vocabulary.of(texts)
    assert vocabulary.matrix.shape == (len(texts), len(vocabulary.terms))
    assert all(word for word in vocabulary.marking(np.ones(len(texts)), 3))
