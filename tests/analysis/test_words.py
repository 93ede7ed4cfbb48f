import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.collocations import BigramAssocMeasures, BigramCollocationFinder

from ppl_models.analysis.vocabulary import Vocabulary
from ppl_models.analysis.words import content_words, without_addresses

CASES = {
    "Die Regierung hat sich nicht über den Haushalt geeinigt.": "regierung haushalt geeinigt",
    "They die in the war, and so does a man who has a hat.": "die war man hat",
    "Il dit que l'économie et l\u2019emploi d'Europe sont là.": "économie emploi europe",
    "İzmir ve IĞDIR için de bu kadar bir köprü, Ege'nin.": "izmir \u0131ğd\u0131r köprü ege",
    "Erdoğan was in Iran and İzmir with the envoy.": "erdoğan iran izmir envoy",
    "Fish &amp; chips &amp;amp; peas<br />caf&eacute;": "fish chips peas café",
    "RT @united_air: late! me@mail.org www.a.de t.co/xy a.com https://b.c #delay": "late delay",
    "We'll see Obama's plan, won't they?": "obama plan",
    "Это не только экономика, но и политика.": "экономика политика",
}


@pytest.mark.parametrize(("text", "wanted"), CASES.items())
def test_only_content_words_are_left(text, wanted):
    english = ["This is one of the texts that are in English."] * 5
    for texts in ([text], [text, *english]):
        assert [*filter(None, next(content_words(texts)))] == wanted.split()


def test_own_stop_words_break_phrases_too():
    texts = ["The United States treasury."] * 3 + [f"Word{at} alone{at}." for at in range(40)]
    assert Vocabulary.of(texts, ["UNITED"]).marking(np.arange(43) < 3, 3) == ["states treasury"]


def test_a_language_with_no_list_is_named_by_what_differs():
    random, is_first = np.random.default_rng(0), np.arange(400) < 200
    chances = np.where(is_first[:, None], [0.95, 0.1, 0], [0.7, 0, 0.1])
    texts = [
        ", ".join(np.array(["zorp", "blick", "fnord"])[e])
        for e in random.random((400, 3)) < chances
    ]
    assert Vocabulary.of(texts).marking(is_first, 1) == ["blick"]


def test_a_repost_is_a_copy():
    assert without_addresses("RT @a: Late  again https://t.co/1") == without_addresses("late again")


@given(st.integers(0, 1000))
def test_pairs_are_those_of_nltk(seed):
    random = np.random.default_rng(seed)
    chances = 1 / np.arange(1, 201)
    pairs = [
        (f"a{n}", f"b{n + random.integers(2)}")
        for n in random.choice(200, 150, p=chances / chances.sum())
    ]
    finder = BigramCollocationFinder.from_documents(pairs)
    finder.apply_freq_filter(3)
    wanted = {pair for pair, pmi in finder.score_ngrams(BigramAssocMeasures.pmi) if pmi >= 3}
    assert {e for e in Vocabulary.of([*map(" ".join, pairs)]).terms if len(e) == 2} == wanted
