"""The demo's corpus: paragraphs of the language reference that every Python ships with."""

import re
from pydoc_data.topics import topics

from ppl_models.data.corpus import Corpus
from ppl_models.data.sentences import sentence_breaks


def python_docs() -> Corpus:
    """Each distinct paragraph of prose with three or more sentences."""
    texts: dict[str, None] = {}
    for topic in topics.values():
        for paragraph in re.split(r"\n\s*\n", topic):
            text = " ".join(paragraph.split())
            is_prose = text[:1].isupper() and text.endswith(".") and ">>>" not in text
            if is_prose and len(sentence_breaks(text)) >= 2:
                texts[text] = None
    return Corpus(list(texts))
