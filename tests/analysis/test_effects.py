"""Regressions and contrasts, against statsmodels and against planted effects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure

import ppl_models as ppl
from helpers import TOPICS, planted, reader
from ppl_models import analysis
from ppl_models.analysis.contrast import differences
from ppl_models.analysis.group_shares import Shares

SIZE = 400


@pytest.fixture(scope="module")
def study(decoder):
    """The sea gains 0.3 in party b, and 0.004 a year. Party b comes late, which confounds them."""
    random, (texts, names) = np.random.default_rng(0), planted(4 * SIZE)
    pools = {name: [t for t, n in zip(texts, names, strict=True) if n == name] for name in TOPICS}
    frame = pd.DataFrame({"year": random.integers(0, 100, SIZE), "author": np.arange(SIZE) % 40})
    frame["party"] = np.where(random.random(SIZE) < frame.year / 100, "b", "a")
    is_sea = random.random(SIZE) < 0.1 + 0.3 * (frame.party == "b") + 0.004 * frame.year
    frame["text"] = [
        pools["sea" if each else random.choice(["farm", "sky"])].pop() for each in is_sea
    ]
    frame["day"], frame["lone"] = [f"{1900 + e}-01-01" for e in frame.year], frame.author == 0
    run = ppl.Run(ppl.HTHVAE(decoder, global_dim=3, local_dim=2), reader)
    topics = analysis.topics(run, ppl.Corpus.from_pandas(frame.astype(str)), 3)
    return frame, topics, topics.labels[is_sea.idxmax()]


def test_a_planted_effect_is_recovered(study):
    _, topics, sea = study
    found = analysis.effects(topics, "party + year")
    assert [*found.table] == ["topic", "term", "estimate", "low", "high"]
    own = found.table.query("topic == @sea").set_index("term")
    for term, true in {"party[T.b]": 0.3, "year": 0.004}.items():
        assert 0 < own.low[term] < true < own.high[term]
    assert analysis.effects(topics, "party").table.query("topic == @sea").low.iloc[1] > 0.3
    by_day = analysis.effects(topics, "~ party + day").table.query("term == 'day'")
    assert by_day.estimate.iloc[sea] == pytest.approx(own.estimate["year"], rel=1e-3)
    assert len(analysis.effects(topics, "party + bs(year, df=5)").table) == 3 * 7
    ax = analysis.plot_effects(found, ax=Figure().subplots())
    assert "party[T.b]" in ax.get_xlabel() and "party[T.b]" in found._repr_html_()


@pytest.mark.parametrize("cluster", [None, "author"])
def test_intervals_are_those_of_the_jackknife_and_of_the_assignments(study, cluster):
    frame, topics, _ = study
    soft = 0.6 * topics.by_passage + 0.4 / 3
    topics = replace(topics, assigned=(topics.texts, soft))
    groups = {"groups": frame.author if cluster else np.arange(SIZE)}
    model = smf.ols("share ~ party + year", frame.assign(share=topics.probabilities[:, 0]))
    fitted = model.fit(cov_type="cluster-crv3", cov_kwds=groups)
    is_drawn = np.random.default_rng(0).random((len(soft), 4000)) < soft[:, :1]
    draws = np.linalg.lstsq(model.exog, topics.texts.weights @ is_drawn)[0]
    wanted = np.sqrt(fitted.bse**2 + draws.var(1)).to_numpy()
    found = analysis.effects(topics, "party + year", cluster=cluster).table.query("topic == 0")
    assert found.estimate.to_numpy() == pytest.approx(fitted.params.to_numpy())
    quantiles = (found.high - found.estimate).to_numpy() / wanted
    assert quantiles == pytest.approx(2.04 if cluster else 1.97, abs=0.06)


def test_only_a_term_that_rests_on_one_cluster_has_no_interval(study):
    table = analysis.effects(study[1], "party + lone", cluster="author").table
    assert (np.isinf(table.high) == (table.term == "lone[T.True]")).all()


@pytest.mark.parametrize(
    ("formula", "cause"),
    [("town", "The fields are: year"), ("y ~ year", "right side"), ("year + I(2 * year)", "apart")],
)
def test_a_wrong_formula_is_named(study, formula, cause):
    with pytest.raises(ppl.InputError, match=cause):
        analysis.effects(study[1], formula)


def test_documents_without_a_value_are_counted(study):
    frame, topics, _ = study
    gaps = topics.on(ppl.Corpus.from_pandas(frame[:60].assign(party=frame.party[5:60])))
    with pytest.warns(UserWarning, match="Left out 5 documents"):
        assert analysis.effects(gaps, "party").documents == 55
    undated = topics.on(ppl.Corpus.from_pandas(frame[:60].assign(year=frame.year[2:60])))
    with pytest.warns(UserWarning, match="Left out 2 documents"):
        assert np.isfinite(analysis.effects(undated, "bs(year, df=3)").table.low).all()
    with pytest.raises(ppl.InputError, match='Row 0 has no "party"'):
        analysis.effects(gaps, "year", cluster="party")


def test_clusters_keep_a_null_contrast_honest_and_a_real_one_clear():
    random, units, excluded = np.random.default_rng(0), np.repeat(range(30), 8), []
    for _ in range(200):
        shares = random.dirichlet([3] * 4, 30)[units] + random.normal(0, 0.01, (240, 4))
        a, certain = (random.permutation(30) < 15)[units], np.zeros((240, 4))
        tables = [
            differences(Shares(shares + shift * a[:, None], certain, own), a, ~a)
            for shift, own in ((0, np.arange(240)), (0, units), (0.2, units))
        ]
        excluded.append([(each.low > 0) | (each.high < 0) for each in tables])
    by_document, by_cluster, when_real = np.mean(excluded, (0, 2))
    assert by_cluster < 0.06 and by_document > 0.3 and when_real > 0.8


def test_a_contrast_lists_all_that_clearly_differs_and_nothing_else(study):
    frame, topics, sea = study
    corpus = ppl.Corpus.from_pandas(frame)
    found = analysis.contrast(topics.run, corpus, "party", "b", topics=topics, cluster="author")
    (table,) = found.tables().values()
    assert len(table) == 3 and table.topic.iloc[0].startswith(f"{sea}: ")
    null = analysis.contrast(topics.run, corpus, "author", np.arange(0, 40, 2), topics=topics)
    assert null.tables() == {} and null.verdict == "No topic's share clearly differs."
