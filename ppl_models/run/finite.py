"""Refuse a document from which a NaN or an infinity would reach the model.

One that goes no further does no harm: it may be in a field that the model never reads, or mark a
missing value that `collate` replaces.
"""

import math
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import nn

from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.data.finite import NotFinite, first_not_finite
from ppl_models.data.items import Items
from ppl_models.errors import InputError
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.traces import run_sites
from ppl_models.train.stage import Stage
from ppl_models.train.state import score_of
from ppl_models.train.weights import weights_of, whole

# A table's cells are text, and these are what `float` makes NaN or infinity of.
_SPELLINGS = {sign + word for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}


def require_finite_items(model: Any, items: Items) -> None:
    for row, item in zip(items.rows.tolist(), items, strict=True):
        found = first_not_finite(item, in_float32=True)
        if found and not _collates_finite(model, item):
            raise NotFinite(
                f"The document in row {row:,} holds {found}, and the model needs finite numbers. "
                "Mend it or leave it out. If it marks a missing value, have the model's collate "
                "replace it and give a mask."
            )


def require_finite_fields(model: Any, corpus: Corpus) -> None:
    """Whether a model reads a field is the same for all documents, so the first one decides."""
    tried: set[tuple[str, str]] = set()
    for document in corpus:
        doubtful = {name: found for name, v in document.fields.items() if (found := _doubt(v))}
        if not tried.issuperset(doubtful.items()):
            tried.update(doubtful.items())
            _try_fields(model, document, doubtful)


def why_not_finite(stage: Stage, networks: nn.Module, data: str) -> str:
    """For a validation with no finite score. It tries each held-out document alone."""
    general = "Check the validation data, and that the model's weights are finite."
    if not all(weight.isfinite().all() for weight in whole(weights_of(networks)).values()):
        return general
    with stage.running():
        for group in stage.loader.valid:
            rows = group.rows.tolist() if isinstance(group, Corpus | Items) else ()
            for at, row in enumerate(rows):
                if score_of(stage.validate([group[at : at + 1]])) == math.inf:
                    return (
                        f"The model has no finite score for the document in row {row:,} of the "
                        f"{data} data. It may hold a value that is huge, or that the model cannot "
                        "produce. Mend it or leave it out."
                    )
    return general


def _try_fields(model: Any, document: Document, doubtful: dict[str, str]) -> None:
    """A field is the cause if the model fails with its value, and runs with a plain number."""
    if _runs_finite(model, document):
        return
    mended = {**document.fields, **{name: _plain(document.fields[name]) for name in doubtful}}
    if not _runs_finite(model, replace(document, fields=mended)):
        return
    for name, found in doubtful.items():
        if not _runs_finite(
            model, replace(document, fields=mended | {name: document.fields[name]})
        ):
            raise NotFinite(
                f'The document in row {document.row:,} holds {found} in its field "{name}", and '
                "the model needs a finite number there. Mend it, or leave the document out."
            )


def _doubt(value: object) -> str | None:
    if isinstance(value, str):
        return repr(value) if value.strip().lower() in _SPELLINGS else None
    return "no value" if value is None else first_not_finite(value, in_float32=True)


def _plain(value: object) -> object:
    """Ones, in the value's shape."""
    try:
        return torch.ones_like(torch.as_tensor(value), dtype=torch.float32).tolist()
    except (TypeError, ValueError, RuntimeError):  # it is no array of numbers
        return 1.0


def _collates_finite(model: Any, item: object) -> bool:
    try:
        with evaluating(model, None, 0):
            return first_not_finite(model.collate([item])) is None
    except Exception:  # such as NaN where a text or a count belongs
        return False


@torch.no_grad()
def _runs_finite(model: Any, document: Document) -> bool:
    """It looks at the sites' values and parameters. Scoring them would run a text's decoder."""
    try:
        with pyro.get_param_store().scope(), evaluating(model, None, 0):
            batch = collated(model, [document], device_of(model))
            sites = run_sites(model, batch).values()
    except InputError:  # the model has its own rule for this field, and will say so itself
        return True
    except Exception:
        return False
    return first_not_finite([batch, *((site["fn"], site["value"]) for site in sites)]) is None
