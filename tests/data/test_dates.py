"""Dates in a field, and in a covariate."""

import json
import math
from datetime import UTC, date, datetime

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from helpers import stories
from ppl_models.data.document import Document
from ppl_models.data.fields import is_date, number_of, numbers_of
from ppl_models.models.ht_hvae.covariates import CovariatePrior


def seconds(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def learned(values, covariate="day"):
    prior = CovariatePrior(2, [covariate], torch.nn.Identity())
    prior.learn([Document("A text.", fields={"day": each}) for each in values], anew=True)
    return prior


@pytest.mark.parametrize(
    "text",
    [
        *("31-Jul-18", "31-JUL-2018", "31JUL2018", "31 July 2018", "31st of July 2018"),
        *("Jul 31, 2018", "Jul-31-18", "Tuesday, July 31st, 2018", "2018-Jul-31"),
        *("2018-07-31", "2018/7/31", "2018.07.31", "31/07/2018", "7/31/18", "31.7.2018"),
    ],
)
def test_a_day_is_the_same_however_it_is_written(text):
    assert number_of(text) == seconds(2018, 7, 31)


@pytest.mark.parametrize(
    "text",
    [
        *("31-Jul-18 15:04", "7/31/2018 3:04:00 PM", "2018-07-31T17:04:00+02:00"),
        *("Tue, 31 Jul 2018 10:04:00 -0500", "Tue Jul 31 15:04:00 +0000 2018"),
        "31 July 2018 at 15:04 GMT",
    ],
)
def test_so_is_a_time(text):
    assert number_of(text) == seconds(2018, 7, 31, 15, 4)


def test_the_century_does_not_depend_on_today():
    found = numbers_of(["1-Jan-69", "1-Jan-68"], "day")
    assert found == [seconds(1969, 1, 1), seconds(2068, 1, 1)]


@pytest.mark.parametrize(
    "labels",
    [
        ["May", "June", "March"],
        ["1st", "2nd", "3rd"],
        ["Mon", "Tue", "today", "now"],
        ["1.2.3", "3.10.12", "2024.1.2", "v1.12.2020"],
        ["1/2", "3/4", "10-12", "4-4-2", "12-34-56"],
        ["May 5", "10:30", "2018-19", "Q1 2020"],
        ["Marketing 2020", "Sunset July 2018", "Theresa May 2017"],
    ],
)
def test_ordinary_categories_are_no_dates(labels):
    assert not any(map(is_date, labels))
    assert learned(labels).known["day"] == {"counts": dict.fromkeys(labels, 1)}


@given(
    st.lists(st.dates(date(1969, 1, 1), date(2068, 12, 31)), max_size=6),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%y-%m-%d", "%d-%b-%y"]),
)
def test_a_column_is_read_in_the_order_that_one_of_its_dates_shows(days, form):
    days = [*days, date(1999, 12, 31)]
    found = numbers_of([day.strftime(form) for day in days], "day")
    assert found == [seconds(day.year, day.month, day.day) for day in days]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["01/02/2020", "03/04/2020"], '"01/02/2020", may be day-first or month-first'),
        (["2020-12-31", "1.2.2020"], "may be day-first or month-first"),
        (["18-07-31", "18-08-30"], "may be day-first or year-first"),
        (["13/01/2020", "01/13/2020"], 'not in one order: it has "01/13/2020" and "13/01/2020"'),
    ],
)
def test_an_order_in_doubt_is_refused(labels, message):
    with pytest.raises(ppl.InputError, match=f"{message}.*2024-12-31"):
        numbers_of(labels, "day")
    with pytest.raises(ppl.InputError, match=message):
        learned(labels)


def test_the_way_out_that_the_refusal_names_works():
    with pytest.raises(ppl.InputError, match=r'"day:day-first".*"day:categorical"'):
        learned(["01/02/03"])
    orders = {"day-first": (2003, 2, 1), "month-first": (2003, 1, 2), "year-first": (2001, 2, 3)}
    for order, day in orders.items():
        about = learned(["01/02/03"], f"day:{order}").known["day"]
        assert (about["order"], about["quantiles"][0]) == (order, seconds(*day))
    assert learned(["01/02/03"], "day:categorical").known["day"] == {"counts": {"01/02/03": 1}}
    with pytest.raises(ppl.InputError, match='are month-first, and "13/01/2020" is not'):
        learned(["13/01/2020"], "day:month-first")


def test_dates_that_show_no_order_give_none_to_later_ones():
    assert "order" not in learned(["05/05/2020", "31-Jul-18", ""]).known["day"]
    assert math.isnan(number_of("01/02/2020"))


def test_quantiles_count_every_document():
    about = learned(["1-Jan-20"] * 3 + ["", "1-Jan-21"]).known["day"]
    assert about["quantiles"][::16] == [seconds(2020, 1, 1)] * 2 + [seconds(2021, 1, 1)]
    assert about["missing"] == 1


@pytest.mark.parametrize("other", ["unknown", "31-Feb-18", "2018"])
def test_another_value_among_dates_is_named(other):
    with pytest.raises(ppl.InputError, match=f'has dates, and also "{other}"'):
        learned(["31-Jul-18"] * 20 + [other])


def test_a_few_dates_among_categories_are_categories():
    assert "counts" in learned(["early", "late", "01/02/2020"]).known["day"]


def test_dates_that_a_stored_run_took_for_categories_stay_so():
    prior = CovariatePrior(2, ["day"], torch.nn.Identity())
    prior.restore({"day": {"counts": {"31-Jul-18": 2, "01/02/2020": 1}}})
    prior.learn([Document("A text.", fields={"day": "1-Aug-18"})], anew=False)
    assert prior.known == {"day": {"counts": {"31-Jul-18": 2, "01/02/2020": 1, "1-Aug-18": 1}}}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stored_run_reads_later_dates_in_the_order_of_its_training(make_pair, tmp_path):
    def corpus(*days):
        pairs = zip(stories(len(days)), days, strict=True)
        return ppl.Corpus(Document(text, fields={"day": day}) for text, day in pairs)

    train = corpus("13/01/2020", "01/01/2020", "05/03/2020", "20/06/2020")
    ppl.fit(*make_pair(covariates=["day"]), train, steps=1, topic_steps=0, out=tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())["model"]["options"]
    assert stored["covariate_values"]["day"]["order"] == "day-first"
    model = ppl.load(tmp_path).model
    for weights in model.global_prior.parameters():  # its head starts as if there were no fields
        torch.nn.init.normal_(weights)

    def mean(day):
        return model.global_prior(model.collate(corpus(day))).mean

    assert torch.equal(mean("01/02/2020"), mean("2020-02-01"))
    assert not torch.allclose(mean("01/02/2020"), mean("2020-01-02"))
    with pytest.raises(ppl.InputError, match='are day-first, and "01/13/2020" is not'):
        mean("01/13/2020")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_shares_and_the_report_read_a_whole_field_in_one_order(make_pair, tmp_path):
    days = {
        "unclear": ["01/02/2020", "01/03/2020", "01/04/2020"],
        "day": ["01/02/2020", "01/03/2020", "13/04/2020"],
    }
    corpus = ppl.Corpus(
        Document(text, fields={name: each[row % 3] for name, each in days.items()}, row=row)
        for row, text in enumerate(stories(24))
    )
    run = ppl.Run(*make_pair(shaken=True))
    topics = ppl.analysis.topics(run, corpus, k=2)
    found = topics.shares("day")["at"].dt.date.unique().tolist()
    assert found == [date(2020, 2, 1), date(2020, 3, 1), date(2020, 4, 13)]
    with pytest.raises(ppl.InputError, match="may be day-first or month-first"):
        topics.shares("unclear")
    ppl.analysis.report(run, corpus, page := tmp_path / "report.html")
    assert "Along day" in page.read_text(encoding="utf-8")
