"""A run's history as a table, whether `fit` wrote it or a script of one's own."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ppl_models.run.run import Run

_PLACE = ["stage", "split", "step"]


def history_of(run: Run) -> pd.DataFrame:
    """Each record's `stage`, `split` and `step`, and a column for each figure that is a number.

    A script may leave out the first three, or keep its losses alone. A figure that is missing or
    not finite is NaN.
    """
    rows: list[dict[str, Any]] = []
    steps: dict[str, float] = {}  # each stage's latest
    for each in run.history:
        record = each if isinstance(each, Mapping) else {"loss": each}
        stage, split = str(record.get("stage", "training")), record.get("split", "train")
        figures = {str(name): _number(value) for name, value in record.items()}
        steps[stage] = figures.get("step", steps.get(stage, 0) + (split == "train"))
        rows.append(figures | {"stage": stage, "split": split, "step": steps[stage]})
    return pd.DataFrame(rows, columns=None if rows else _PLACE)


def figures_in(records: pd.DataFrame) -> list[str]:
    return [name for name in records if name not in _PLACE and records[name].count()]


def _number(value: object) -> float:
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        return math.nan
    return float(value)
