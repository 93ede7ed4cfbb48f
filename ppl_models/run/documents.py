"""The documents as a model takes them."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ppl_models.data.config import LengthConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.data.items import Items
from ppl_models.data.lengths import report_skipped
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError
from ppl_models.protocol import Model, kind_of, optional_method
from ppl_models.run.finite import require_finite_fields, require_finite_items

T = TypeVar("T")


def kept_by(model: Model, data: Any) -> Any:
    """The documents that the model takes, as a Corpus, Vectors or Items. There must be some."""
    if keep := optional_method(model, "keep"):
        data = keep(data)
    elif isinstance(data, Corpus):
        report_skipped(data)
    elif isinstance(data, Vectors):
        data = data.rows().x
    if not isinstance(data, Corpus | Vectors | Items):
        data = Items(data)
        if len(data) and isinstance(data[0], Document):
            data = Corpus(data)
    if not len(data):
        raise InputError("There is no document to use.")
    if isinstance(data, Corpus):
        require_finite_fields(model, data)
    elif isinstance(data, Items):  # `Vectors` check their rows as they read them
        require_finite_items(model, data)
    return data


def filtered_by_length(model: Model, data: T, lengths: LengthConfig) -> T:
    if filter_by_length := optional_method(model, "filter_by_length"):
        return filter_by_length(data, lengths)
    if limits := lengths.changed("min_tokens", "max_tokens", "split_long"):
        raise InputError(f"A model of the kind {kind_of(model)} takes no {limits[0]}.")
    return data


def counts_tokens(model: Model) -> bool:
    return optional_method(model, "token_count") is not None


def lengths_of(model: Model, kept: Any) -> ArrayLike:
    """How much each piece counts in its document: by its tokens, if the model counts those."""
    count = optional_method(model, "token_count")
    return np.array([*map(count, kept)]) if count and isinstance(kept, Corpus) else 1
