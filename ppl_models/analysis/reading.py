"""What topics, contrasts and outliers share: the given texts, each with its posterior."""

import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import normalize

from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.data.fields import label_of
from ppl_models.data.lengths import report_skipped
from ppl_models.errors import InputError
from ppl_models.protocol import kind_of
from ppl_models.run.codes import Codes, Inputs, codes_of, inputs_of
from ppl_models.run.posterior import mended
from ppl_models.run.run import Run


@dataclass(frozen=True)
class Texts:
    """Everything has a row for each input, a long or an empty one too."""

    run: Run
    inputs: Inputs
    codes: Codes

    @cached_property
    def texts(self) -> list[str]:
        return [getattr(each, "text", each) for each in self.inputs.documents]

    @cached_property
    def rows(self) -> np.ndarray:
        return self.inputs.rows

    @cached_property
    def is_first_copy(self) -> np.ndarray:
        return ~pd.Series(self.texts, dtype=object).duplicated().to_numpy()

    @cached_property
    def directions(self) -> np.ndarray:
        """Each posterior mean from the corpus's centre, at unit length."""
        return normalize(self.codes.mean - self.codes.mean.mean(0))

    @cached_property
    def piece_directions(self) -> np.ndarray:
        """The same for each of the documents and pieces that the model read."""
        return normalize(self.codes.piece_means - self.codes.mean.mean(0))

    @cached_property
    def field_names(self) -> list[Any]:
        fields = (getattr(each, "fields", {}) for each in self.inputs.documents)
        return [*dict.fromkeys(name for each in fields for name in each)]

    def values(self, field: str) -> list[Any]:
        """A field's value for each input, or None."""
        if field not in self.field_names:
            has = ", ".join(map(str, self.field_names)) or "none"
            raise InputError(f'The documents have no field "{field}" (they have: {has}).')
        return [_mended(each.fields.get(field)) for each in self.inputs.documents]


def _mended(value: Any) -> Any:
    return mended(label_of(value) if isinstance(value, list | dict) else value)


def read_texts(run: Run, corpus: Any, seed: int) -> Texts:
    if isinstance(corpus, Corpus):
        report_skipped(corpus)
    inputs = inputs_of(run.model, corpus)
    if not all(isinstance(each, Document | str) for each in inputs.documents):
        raise InputError(f"This takes texts, and this run of {kind_of(run.model)} is given none.")
    if len({*inputs.owners}) < 2:
        raise InputError("This takes 2 documents or more.")
    return Texts(run, inputs, codes_of(run.model, run.guide, inputs, seed))


def excerpt(text: str, width: int = 160) -> str:
    line = " ".join(text[: 4 * width].split())
    if len(line) <= width:
        return line
    return f"{textwrap.wrap(line, width - 1)[0]}…"
