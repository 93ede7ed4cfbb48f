"""The NoRBERT paper's policies: which words of a text are hidden."""

import random
import re

from ppl_models.data.config import Policy
from ppl_models.seeding import derive_seed

Span = tuple[int, int]  # of characters

_WORD = re.compile(r"\w+(?:['\u2019]\w+)*|[^\w\s]")
# The chances of 0, 1, 2, ... masks, which fall on content words.
_COUNTS = {"low": (0.6, 0.2, 0.2), "b1": (0.2, 0.16, 0.128, 0.512)}
_COUNTS["disrupted"] = _COUNTS["low"]
# The chance for each word or punctuation mark.
_RATES = {"medium": 0.4, "high": 0.6, "b2": 0.6}

# Determiners, pronouns, question words, auxiliaries, prepositions, conjunctions and adverbs.
_FUNCTION_WORDS = """
a an the this that these those each both all any some no few more most other such same own
i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his
himself she her hers herself it its itself they them their theirs themselves
who whom whose which what when where why how
am is are was were be been being have has had having do does did doing can cannot could will
would shall should may might must
about above after against at before below between by down during for from in into of off on onto
out over through to under until up with
and as because but if nor or so than while
again here just not now once only then there too very
"""
STOP_WORDS = frozenset(_FUNCTION_WORDS.split())


def choose_words(text: str, policy: Policy, seed: int) -> list[Span]:
    """They depend on the text, the policy and the seed alone, so all models get the same masks."""
    chance, words = random.Random(derive_seed(seed, text)), list(_WORD.finditer(text))
    if policy in _RATES:
        return [word.span() for word in words if chance.random() < _RATES[policy]]
    content = [word.span() for word in words if _is_content(word[0])]
    (count,) = chance.choices(range(len(_COUNTS[policy])), _COUNTS[policy])
    return sorted(chance.sample(content, min(count, len(content))))


def is_word(token: str) -> bool:
    return any(character.isalnum() for character in token)


def _is_content(word: str) -> bool:
    stem, _, ending = word.lower().replace("\u2019", "'").partition("'")
    return word[0].isalnum() and stem not in STOP_WORDS and ending != "t"  # as in "isn't"
