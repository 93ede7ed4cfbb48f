"""Which documents a model trains on, and which it is validated on."""

import warnings
from typing import Any

import numpy as np

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.pieces import first_pieces
from ppl_models.errors import counted
from ppl_models.seeding import derive_seed

_HELD_OUT_SHARE = 0.05


def training_and_validation(
    model: Any, train: Texts, valid: Texts | None, most: int
) -> tuple[Corpus, Corpus, Corpus]:
    """All that the model keeps of `train`, the part that it trains on, and that for validation."""
    given = model.keep(train)
    if valid is None:
        training, held_out = _hold_out(given, most)
    else:
        training, offered = given, model.keep(valid)
        held_out = offered._take(np.flatnonzero(_first_by_hash(offered, most)))
    if shared := len(np.intersect1d(training._digests, held_out._digests)):
        warnings.warn(
            f"The training data holds {counted(shared, 'validation document')}, so validation "
            "cannot show overfitting.",
            stacklevel=5,
        )
    return given, training, held_out


def describe_data(given: Corpus, training: Corpus, valid: Corpus, held_out: bool) -> dict[str, Any]:
    return {
        "documents": len(training),
        "valid_documents": len(valid),
        "skipped": len(given.skipped),
        "identity": {
            "validation": "held out" if held_out else _identity(valid),
            "training": _identity(given),
        },
    }


def _identity(corpus: Corpus) -> str:
    return f"{counted(len(corpus), 'document')} with the fingerprint {corpus.fingerprint[:16]}"


def _first_by_hash(corpus: Corpus, size: int) -> np.ndarray:
    """True at all copies of `size` texts, chosen by another hash than that of `Corpus.split`.

    A split document's pieces follow one another, so at most one document is chosen in part.
    """
    digests = corpus._digests
    keys = [derive_seed("valid", each) for each in digests[first_pieces(corpus._rows)].tolist()]
    ordered = dict.fromkeys(digests[np.argsort(keys, kind="stable")].tolist())
    return np.isin(digests, np.array([*ordered][:size], dtype=np.int64))


def _hold_out(corpus: Corpus, most: int) -> tuple[Corpus, Corpus]:
    distinct = len(np.unique(corpus._digests))
    size = min(most, max(1, round(_HELD_OUT_SHARE * distinct)), distinct - 1)
    is_held = _first_by_hash(corpus, size)
    return corpus._take(np.flatnonzero(~is_held)), corpus._take(np.flatnonzero(is_held))
