"""Sentence boundaries, from NLTK's Punkt with a list of abbreviations in place of a download."""

from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

# Words that often end a sentence too, such as "no" and "etc", are left out.
_ABBREVIATIONS = """
    a.k.a a.m al approx ave ca cf ch co corp dept dr e.g eg eq eqs fig figs i.e i.i.d ie inc jr lett
    ltd mr mrs ms mt p.m ph.d phys pp prof ref refs resp rev sec sect sr st u.k u.s viz vol vs w.r.t
"""

_parameters = PunktParameters()
_parameters.abbrev_types = set(_ABBREVIATIONS.split())
_punkt = PunktSentenceTokenizer(_parameters)


def sentence_breaks(text: str) -> list[int]:
    """The position just after each sentence but the last."""
    return [end for _, end in _punkt.span_tokenize(text)][:-1]
