"""A text's words, and which of them say what it is about."""

import html
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from sys import intern

import numpy as np
import regex
import stopwordsiso
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ppl_models.data.document import normalise
from ppl_models.text.bleu import UNSPACED_CHARACTER, UNSPACED_LETTER

_LETTERS = rf"[\w--_--{UNSPACED_LETTER}]+"
_PART = regex.compile(
    rf"""
    \\\p{{L}}+ | &\w+; | </?[a-z]\w*(?:\s+[\w-]+=[^<>]{{1,300}})?\s*/?>    # LaTeX and HTML
    | @[\w.@-]+ | [\w.+-]{{1,64}}@[\w.-]+ | u/\w{{3,}}                     # handles and e-mail
    | (?:https?:|www\.|h[tps]{{0,4}}…)\S* | (?:[\w-]{{1,64}}\.){{1,4}}
        (?:(?:com|org|net|edu|gov|io|co\.[a-z]{{2}})\b|[a-z]{{2,3}}/)\S*   # web addresses
    | ({UNSPACED_CHARACTER.pattern}|{_LETTERS}(?:[-']{_LETTERS})*)         # a word
    | \S
    """,
    regex.V1 | regex.VERBOSE,
)
_ADDRESS = re.compile(r"(?:^RT )?@\w+:?|https?://\S+")
_LATIN = regex.compile(r"\p{Latin}")

# The library's list for English has many words such as "research", so this one is shorter.
_MEANINGFUL = "amount bill call computer cry detail empty fill find fire interest move name system"
_ALSO = "al did does et just ll rt shall ve"
_ENGLISH = ENGLISH_STOP_WORDS - {*_MEANINGFUL.split()} | {*_ALSO.split()}
_CORPUS_VOTES = 3  # the corpus's language counts as much as this many of a text's own words


def words_of(text: str) -> list[str]:
    """In lower case, and parted at hyphens. In a script with no spaces, each character is one."""
    return [word for part in _parts(text) if part for word in part.split("-")]


def content_words(texts: Sequence[str], stop_words: Collection[str] = ()) -> Iterator[list[str]]:
    """Each text's words, with "" in place of each mark, stop word and function word.

    A text loses the function words of its own language, and those of English.
    """
    parts = [[*map(intern, _parts(text))] for text in texts]
    own = {word for each in stop_words for word in _parts(normalise(each))}

    @cache
    def content_in(language: str) -> Callable[[str], str]:
        return cache(partial(_content, left_out=_function_words()[language] | _ENGLISH | own))

    for text, words, language in zip(texts, parts, _languages(parts), strict=True):
        if language == "tr":  # where I is the capital of the dotless i
            words = _parts(text.replace("I", "\u0131"))
        yield [*map(content_in(language), words)]


def without_addresses(text: str) -> str:
    """What copies have in common, though one may be a repost, or differ in its case or spaces."""
    return " ".join(_ADDRESS.sub(" ", text).casefold().split())


def _parts(text: str) -> list[str]:
    """Its words in lower case, with "" for anything that parts them."""
    plain = html.unescape(text).replace("\u2019", "'").replace("\u0130", "i")
    return _PART.findall(plain.lower())


def _content(word: str, left_out: Collection[str]) -> str:
    if not word or word in left_out or word[0].isdigit() or word.endswith("n't"):
        return ""
    before, apostrophe, after = word.partition("'")
    if apostrophe and _LATIN.match(word):  # as in l'économie, or else in Turkey's
        return _content(before, left_out) or _content(after, left_out)
    return word if len(word) > 1 or UNSPACED_CHARACTER.match(word) else ""


def _languages(parts: Sequence[list[str]]) -> list[str]:
    """For each text, the language of which it has the most function words."""
    lists = _function_words()
    telling = {w for w in frozenset().union(*lists.values()) if _content(w, ())}
    found = map(telling.intersection, parts)
    votes = np.array([[len(own & each) for each in lists.values()] for own in found], dtype=float)
    votes = votes.reshape(len(parts), len(lists))
    total = votes.sum(0)
    names = np.array([*lists])
    return names[(votes + _CORPUS_VOTES * total / max(total.max(), 1)).argmax(1)].tolist()


@cache
def _function_words() -> dict[str, frozenset[str]]:
    others = sorted(stopwordsiso.langs() - {"en"})
    return {"en": _ENGLISH} | {name: frozenset(stopwordsiso.stopwords(name)) for name in others}
