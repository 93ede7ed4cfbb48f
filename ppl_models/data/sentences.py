"""Where a text's sentences end, by each of the splitters."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import Any

import sentencex

from ppl_models.data.config import Splitter

# Words that often end a sentence too, such as "no" and "etc", are left out. Runs that split with
# Punkt depend on this list as it is.
_ABBREVIATIONS = """
    a.k.a a.m al approx ave ca cf ch co corp dept dr e.g eg eq eqs fig figs i.e i.i.d ie inc jr lett
    ltd mr mrs ms mt p.m ph.d phys pp prof ref refs resp rev sec sect sr st u.k u.s viz vol vs w.r.t
"""

# sentencex knows ordinary prose. It would break inside a formula and before each "(2)", and it
# takes an accent or a "<" for an opening mark, after which it misses the next ends of sentences.
_NOT_PROSE = re.compile(
    r"""
    (?=[$\\`'<>/:;(\divx]) (?:                                          # a quick test, for speed
    \$\$[^$]{1,500}\$\$ | (?<!\\)\$(?!\s|\d[^$]{0,500}[.!?]\s+[A-Z])[^$]{1,500}(?<!\s)\$(?!\d)
                                                                        # mathematics, not prices
    | \\\([^\n]{1,500}?\\\) | \\\[[^\n]{1,500}?\\\]
    | (?P<mark> \\["'`] | `` | '' | [<>] | /(?=[a-z]\.)                 # as in "km/s."
      | (?<=\s)[:;]-?[()] | (?<=\d)'\d\d?"(?!")                         # as in :( and 5'10"
      | \((?:\d\d?|[ivx]{1,4}|[a-z])\)
      | (?:(?<=[:;,]\ )|(?<=\band\ ))(?:\d\d?|[ivx]{1,4})\) ) )
    """,
    re.VERBOSE,
)
_ENDS_IN_A_STOP = re.compile(r"\.\s*(?:\$\$?|\\[)\]])$")
_SPACED_MARK = re.compile(r"[?!](?<= .)(?= +\w)")  # in text that has been tokenised
_BLANK_LINE = re.compile(r"\n\s*\n")
# What a scientific text cites by, which sentencex does not know.
_CITING = re.compile(r"(?i)\b(?:approx|ch|eqs?|figs?|lett|phys|pp|refs?|resp|sect?|vol)\.$")
_NUMBER_OF_AN_ITEM = re.compile(r"\W{0,2}\d+(?:\.\d+)*[.)]+")


def sentence_breaks(text: str, splitter: Splitter) -> list[int]:
    """The position just after each sentence of `text` but the last."""
    return _SPLITTERS[splitter](text)


def _by_sentencex(text: str) -> list[int]:
    plain = _NOT_PROSE.sub(_as_a_word, text)
    plain = _BLANK_LINE.sub(lambda found: "\n" * len(found[0]), plain)
    sentences = sentencex.get_sentence_boundaries("en", plain)
    ends = {each["start_index"] + len(each["text"].rstrip()) for each in sentences[:-1]}
    ends |= {found.end() for found in _SPACED_MARK.finditer(plain)}
    return _with_words(text, (end for end in sorted(ends) if _can_end(text, end)))


def _as_a_word(found: re.Match[str]) -> str:
    """Letters of the same length, so that positions hold. A formula keeps a last full stop."""
    size = len(found[0])
    if found["mark"]:
        return " " * size if found[0] in ("``", "''") else "X".ljust(size, "x")
    return "X".ljust(size - 1, "x") + ("." if _ENDS_IN_A_STOP.search(found[0]) else "x")


def _can_end(text: str, end: int) -> bool:
    """An ASCII mark with no space after it is inside a name or a number."""
    if not 0 < end < len(text) or (text[end - 1].isascii() and _runs_on(text[end])):
        return False
    return text[end] == "\n" or not _CITING.search(text[max(0, end - 8) : end])


def _runs_on(character: str) -> bool:
    """Chinese and Japanese put no space after a mark."""
    return not character.isspace() and character < "\u2e80"


def _with_words(text: str, ends: Iterable[int]) -> list[int]:
    """A sentence has a letter or digit. Other marks join the one before, and "2." the next."""
    kept: list[int] = []
    for start, end in pairwise([0, *ends, len(text)]):
        part = text[start:end].strip()
        if not any(map(str.isalnum, part)):
            if part and kept:
                kept[-1] = end
        elif end == len(text) or not _NUMBER_OF_AN_ITEM.fullmatch(part):
            kept.append(end)
    return kept[:-1]


def _by_punkt(text: str) -> list[int]:
    return [end for _, end in _punkt().span_tokenize(text)][:-1]


@cache
def _punkt() -> Any:
    """NLTK's, with a list of abbreviations in place of a download."""
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer  # slow to import

    parameters = PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    return PunktSentenceTokenizer(parameters)


def _by_lines(text: str) -> list[int]:
    lines = (line for line in re.finditer(".+", text) if line[0].strip())
    return [line.start() + len(line[0].rstrip()) for line in lines][:-1]


_SPLITTERS: dict[Splitter, Callable[[str], list[int]]] = {
    "sentencex": _by_sentencex,
    "punkt": _by_punkt,
    "lines": _by_lines,
}
