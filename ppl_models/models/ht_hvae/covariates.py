"""Fields of a document in the prior of z_t."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.distributions import Normal
from torch import nn
from torch.distributions import Distribution

from ppl_models.data.dates import ORDERS
from ppl_models.data.document import Document
from ppl_models.data.fields import date_order, is_date, is_number_or_date, label_of, number_of
from ppl_models.errors import InputError
from ppl_models.text.batch import Batch, MissingField, to_device
from ppl_models.text.layers import GaussianHead

_KINDS = ("categorical", "numeric", *ORDERS)
_MOST_VALUES = 10_000
_QUANTILES = 33  # which describe a number's distribution
_WIDTH = 64


class CovariatePrior(nn.Module):
    """p(z_t | fields): the Normal `base`, shifted and stretched by a network of the fields.

    A field whose values are all numbers, or all dates, is numeric. Any other is categorical. A name
    may end in ":categorical" or ":numeric" to decide that. For dates such as 01/02/2020, it may
    end in ":day-first", ":month-first" or ":year-first".

    `known` describes each field as training found it, and is saved with a run: the `counts` of a
    categorical one's values, or a numeric one's `quantiles` and how many were `missing`. Dates
    in digits also have their `order`, in which all later ones are read.
    """

    def __init__(self, global_dim: int, covariates: Sequence[str], base: nn.Module) -> None:
        super().__init__()
        self.base, self.head = base, GaussianHead(_WIDTH, global_dim, shortcut=True)
        self.kinds = dict(map(_name_and_kind, covariates))
        self.tables = nn.ParameterList(torch.zeros(0, _WIDTH) for _ in self.kinds)
        self.known: dict[str, dict[str, Any]] = {}

    def forward(self, batch: Batch) -> Distribution:
        if not self.known:
            raise MissingField("The model has yet to see its covariates' values. Fit it first.")
        features: Any = 0
        for name, table in zip(self.kinds, self.tables, strict=True):
            pairs = np.array([self._encoded(name, _value(d, name)) for d in batch.documents])
            # A value lies between two rows of the table, or for a category on one.
            rows = table[to_device(pairs[:, :2].astype(np.int64), table.device)]
            share = to_device(pairs[:, 2:].astype(np.float32), table.device).to(table)
            features = features + torch.lerp(rows[:, 0], rows[:, 1], share)
        base, (shift, stretch) = self.base(batch), self.head(features)
        return Normal(base.mean + shift, base.stddev * stretch).to_event(1)

    def learn(self, documents: Iterable[Document], anew: bool) -> None:
        """Describe the fields. Unless it is `anew`, a known field only gains its new categories."""
        columns = list(
            zip(*([_value(d, name) for name in self.kinds] for d in documents), strict=True)
        )
        known = {} if anew else self.known
        for (name, kind), values in zip(self.kinds.items(), columns, strict=True):
            if all(label_of(each) == "" for each in values):
                raise InputError(f'No document has a value for the covariate "{name}".')
            known[name] = _described(name, kind, values, known.get(name))
        self.restore(known, keep=not anew)

    def restore(self, known: Mapping[str, dict[str, Any]], keep: bool = False) -> None:
        """Give each field's table the rows that this description calls for."""
        self.known = dict(known)
        for at, name in enumerate(self.kinds if known else ()):
            old, about = self.tables[at], known[name]
            size = len(about["counts"]) if "counts" in about else len(_knots(about)) + 1
            if size != len(old):
                # The same for any seed, so that every process starts from the same rows.
                new = 0.1 * torch.randn(
                    size, _WIDTH, generator=torch.Generator().manual_seed(at), device="cpu"
                )
                new = torch.cat([old.detach(), new[len(old) :].to(old)]) if keep else new.to(old)
                self.tables[at] = nn.Parameter(new, old.requires_grad)

    def completed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """These fields, with a draw from the training data for each covariate that they lack."""
        drawn = {}
        for name, about in self.known.items():
            if name not in fields and "counts" in about:
                counts = torch.tensor([*about["counts"].values()], dtype=torch.float, device="cpu")
                drawn[name] = [*about["counts"]][int(counts.multinomial(1))]
            elif name not in fields:
                drawn[name] = about["quantiles"][int(torch.randint(_QUANTILES, [], device="cpu"))]
        return drawn | dict(fields)

    def _encoded(self, name: str, value: Any) -> tuple[int, int, float]:
        about, label = self.known[name], label_of(value)
        if "counts" in about:
            if label not in about["counts"]:
                common = [f'"{each}"' for each, _ in Counter(about["counts"]).most_common(12)]
                raise InputError(
                    f'The covariate "{name}" never had the value "{label}" in training. Its '
                    f"{len(about['counts']):,} values are {', '.join(common)}"
                    f"{' and others' if len(about['counts']) > len(common) else ''}."
                )
            at = [*about["counts"]].index(label)
            return at, at, 0.0
        knots, number = _knots(about), number_of(value, about.get("order"))
        if label == "" and about["missing"]:
            return len(knots), len(knots), 0.0
        if math.isnan(number):
            raise _not_a_number(name, label, about.get("order"))
        place = float(np.interp(number, knots, range(len(knots))))  # beyond the ends, as at them
        return math.floor(place), math.ceil(place), place % 1


def _name_and_kind(covariate: str) -> tuple[str, str | None]:
    name, _, kind = covariate.rpartition(":")
    return (name, kind) if name and kind in _KINDS else (covariate, None)


def _value(document: Document, name: str) -> Any:
    if name not in document.fields:
        has = ", ".join(map(str, document.fields)) or "none"
        raise MissingField(
            f'The document in row {document.row} lacks the covariate "{name}". Its fields: {has}.'
        )
    return document.fields[name]


def _described(name: str, kind: str | None, values: Sequence[Any], before: Any) -> dict[str, Any]:
    if before is not None and "counts" not in before:
        return before | {"missing": before["missing"] or sum(label_of(v) == "" for v in values)}
    counts: dict[str, int] = Counter(map(label_of, values))
    if before is None and _is_numeric(kind, counts):
        return _described_numbers(name, kind, counts)
    counts = (
        {**dict.fromkeys(before["counts"], 0), **counts, **before["counts"]} if before else counts
    )
    if len(counts) > _MOST_VALUES:
        raise InputError(
            f'The covariate "{name}" has {len(counts):,} values, and the most is {_MOST_VALUES:,}.'
        )
    return {"counts": dict(counts)}


def _is_numeric(kind: str | None, counts: Mapping[str, int]) -> bool:
    """A few other values among numbers are a fault in those, and do not make them categories."""
    if kind is not None:
        return kind != "categorical"
    filled = {label: count for label, count in counts.items() if label}
    numeric = sum(count for label, count in filled.items() if is_number_or_date(label))
    return numeric > 0.9 * sum(filled.values())


def _described_numbers(name: str, kind: str | None, counts: Mapping[str, int]) -> dict[str, Any]:
    labels = [label for label in counts if label]
    dates = [label for label in labels if is_date(label)]
    wanted = set(dates or filter(is_number_or_date, labels))
    if others := [label for label in labels if label not in wanted]:
        raise InputError(
            f'The covariate "{name}" has {"dates" if dates else "numbers"}, and also '
            f'"{others[0]}". Leave a missing value empty, or name it "{name}:categorical".'
        )
    advice = (
        f'Name the covariate with its order, as in "{name}:day-first", or as '
        f'"{name}:categorical" if these are not dates.'
    )
    order = kind if kind in ORDERS else date_order(dates, name, advice)
    numbers = pd.Series({label: number_of(label, order) for label in labels})
    if numbers.hasnans:
        raise _not_a_number(name, numbers.isna().idxmax(), order)
    every = numbers.repeat([counts[label] for label in labels])
    quantiles = every.quantile(np.linspace(0, 1, _QUANTILES), interpolation="nearest")
    about = {"quantiles": quantiles.tolist(), "missing": counts.get("", 0)}
    return about if order is None else about | {"order": order}


def _not_a_number(name: str, label: str, order: str | None) -> InputError:
    if not is_date(label):
        return InputError(f'The covariate "{name}" is a number or a date, and "{label}" is not.')
    if order is None:
        cause = f'The covariate "{name}" has the date "{label}", whose order is in doubt.'
    else:
        cause = f'The dates of the covariate "{name}" are {order}, and "{label}" is not.'
    return InputError(f"{cause} Write such dates as 2024-12-31.")


def _knots(about: Mapping[str, Any]) -> np.ndarray:
    """Between these quantiles, a number's features are linear in it."""
    return np.unique(about["quantiles"][::8])
