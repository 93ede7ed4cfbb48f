"""Which documents a model trains on, and which it is validated on."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.data.pieces import first_pieces
from ppl_models.errors import counted
from ppl_models.run.protocol import Model, kept_by
from ppl_models.seeding import derive_seed

_HELD_OUT_SHARE = 0.05


class Split(NamedTuple):
    given: Any  # all that the model keeps of the training data
    training: Any
    held_out: Any
    description: dict[str, Any]


def split_for_training(model: Model, train: Any, valid: Any, most: int) -> Split:
    """Without `valid`, a few of the training documents are held out: `most` at the most."""
    given = kept_by(model, train)
    if valid is None:
        training, held_out = _hold_out(given, most)
    else:
        training, offered = given, kept_by(model, valid)
        held_out = offered.take(np.flatnonzero(_first_by_hash(offered, most)))
        are_texts = isinstance(given[0], Document | str)
        if shared := are_texts and len(np.intersect1d(training.digests, held_out.digests)):
            warnings.warn(
                f"The training data holds {counted(shared, 'validation document')}, so validation "
                "cannot show overfitting.",
                stacklevel=5,
            )
    description = {
        "documents": len(training),
        "valid_documents": len(held_out),
        "skipped": len(given.skipped),
        "identity": {
            "validation": "held out" if valid is None else _identity(held_out),
            "training": _identity(given),
        },
    }
    return Split(given, training, held_out, description)


def _identity(corpus: Corpus) -> str:
    return f"{counted(len(corpus), 'document')} with the fingerprint {corpus.fingerprint[:16]}"


def _first_by_hash(corpus: Corpus, size: int) -> np.ndarray:
    """True at all copies of `size` texts, chosen by another hash than that of `Corpus.split`.

    A split document's pieces follow one another, so at most one document is chosen in part.
    """
    digests = corpus.digests
    keys = [derive_seed("valid", each) for each in digests[first_pieces(corpus.rows)].tolist()]
    ordered = dict.fromkeys(digests[np.argsort(keys, kind="stable")].tolist())
    return np.isin(digests, np.array([*ordered][:size], dtype=np.int64))


def _hold_out(corpus: Corpus, most: int) -> tuple[Corpus, Corpus]:
    distinct = len(np.unique(corpus.digests))
    size = min(most, max(1, round(_HELD_OUT_SHARE * distinct)), distinct - 1)
    is_held = _first_by_hash(corpus, size)
    return corpus.take(np.flatnonzero(~is_held)), corpus.take(np.flatnonzero(is_held))
