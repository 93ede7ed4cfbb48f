"""Which documents a model trains on, and which it is validated on."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_models.data.corpus import Corpus, sources_of
from ppl_models.data.document import Document
from ppl_models.errors import counted, warn
from ppl_models.protocol import Model
from ppl_models.run.documents import kept_by
from ppl_models.seeding import derive_seed

_HELD_OUT_SHARE = 0.05


class Split(NamedTuple):
    given: Any  # all that the model keeps of the training data
    training: Any
    held_out: Any
    description: dict[str, Any]


def split_for_training(
    model: Model, train: Any, valid: Any, most: int, by_piece: bool = False
) -> Split:
    """Without `valid`, a few of the training documents are held out: `most` at the most.

    `by_piece` chooses pieces in place of whole documents. A stored run that began so must go on so.
    """
    given = kept_by(model, train)
    if valid is None:
        # A single long text, such as a book, has only its own pieces to be validated on.
        training, held_out = _hold_out(given, most, by_piece or _distinct(given, False) == 1)
    else:
        training, offered = given, kept_by(model, valid)
        held_out = offered.take(np.flatnonzero(_first_by_hash(offered, most, by_piece)))
        if isinstance(given[0], Document | str):
            _warn_if_shared(training, held_out)
    held_out = _some_pieces_of_each(held_out, most)
    description = {
        "documents": sources_of(training).count,
        "valid_documents": sources_of(held_out).count,
        "skipped": len(given.skipped),
        "identity": {
            "validation": "held out" if valid is None else _identity(held_out),
            "training": _identity(given),
        },
    }
    return Split(given, training, held_out, description)


def _warn_if_shared(training: Corpus, held_out: Corpus) -> None:
    whole = _digests(held_out, False)
    is_shared = np.isin(whole, _digests(training, False)) | np.isin(
        held_out.digests, training.digests
    )
    if shared := len(np.unique(whole[is_shared])):
        warn(
            f"The training data holds {counted(shared, 'validation document')}, so validation "
            "cannot show overfitting."
        )


def _identity(corpus: Corpus) -> str:
    return f"{counted(len(corpus), 'document')} with the fingerprint {corpus.fingerprint[:16]}"


def _digests(corpus: Corpus, by_piece: bool) -> np.ndarray:
    """Equal for the items that must stay together."""
    return corpus.source_digests if isinstance(corpus, Corpus) and not by_piece else corpus.digests


def _distinct(corpus: Corpus, by_piece: bool) -> int:
    return len(np.unique(_digests(corpus, by_piece)))


def _keys(digests: np.ndarray) -> np.ndarray:
    """Another hash than that of `Corpus.split`, so that the two choices are independent."""
    return np.array([derive_seed("valid", each) for each in digests.tolist()], dtype=np.int64)


def _in_the_first(digests: np.ndarray, order: np.ndarray, size: int) -> np.ndarray:
    """True at all copies of the `size` digests that come first in this order."""
    return np.isin(digests, pd.unique(digests[order])[:size])


def _first_by_hash(corpus: Corpus, size: int, by_piece: bool) -> np.ndarray:
    """True at all copies of `size` documents, or of that many pieces."""
    digests, sources = _digests(corpus, by_piece), sources_of(corpus)
    keys = _keys(digests[sources.first])[sources.numbers]
    return _in_the_first(digests, np.lexsort((sources.starts, sources.numbers, keys)), size)


def _hold_out(corpus: Corpus, most: int, by_piece: bool) -> tuple[Corpus, Corpus]:
    distinct = _distinct(corpus, by_piece)
    size = min(most, max(1, round(_HELD_OUT_SHARE * distinct)), distinct - 1)
    is_held = _first_by_hash(corpus, size, by_piece)
    return corpus.take(np.flatnonzero(~is_held)), corpus.take(np.flatnonzero(is_held))


def _some_pieces_of_each(held_out: Corpus, most: int) -> Corpus:
    """`most` pieces, from each document in turn, so that long documents do not slow validation."""
    keys = _keys(digests := held_out.digests)
    turns = pd.Series(keys).groupby(_digests(held_out, False)).rank("dense")
    return held_out.take(np.flatnonzero(_in_the_first(digests, np.lexsort((keys, turns)), most)))
