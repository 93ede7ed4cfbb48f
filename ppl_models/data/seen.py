"""Which texts a model has trained on, so that scoring those can give a warning.

A script that uses Pyro's own `SVI` has no run to keep this in. So it is kept here, for as long as
the model lives, and nothing is set on the model.
"""

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from ppl_models.data.document import Document, text_digest

_digests: WeakKeyDictionary[object, set[int]] = WeakKeyDictionary()


def trained_on(model: object) -> set[int]:
    """The digests of those texts. A run stores them."""
    return _digests.setdefault(model, set())


def digests_of_texts(documents: Iterable[object]) -> Iterator[int]:
    """Other items have none, since equal numbers need not be copies of one another."""
    for each in documents:
        if isinstance(each, Document):
            yield from each.digests
        elif isinstance(each, str):
            yield text_digest(each)


def has_trained_on(model: object, document: object) -> bool:
    """On this document, or on any piece of the same source."""
    return not trained_on(model).isdisjoint(digests_of_texts([document]))
