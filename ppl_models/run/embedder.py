"""A run as a scikit-learn transformer."""

import os
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from ppl_models.errors import InputError
from ppl_models.run.run import Run, load


class Embedder(TransformerMixin, BaseEstimator):
    """`Run.embed` as a step of a scikit-learn pipeline. The run is trained already, and stays so.

    Args:
        run: A `Run`, or the folder of a saved one.
        seed: As for `Run.embed`.

    Examples:
        >>> from sklearn.linear_model import LogisticRegression
        >>> from sklearn.pipeline import make_pipeline
        >>> classifier = make_pipeline(ppl.Embedder(run), LogisticRegression())
        >>> classifier.fit(corpus.texts, ["a", "b"] * 10).predict(["The cat paints."]).shape
        (1,)
    """

    def __init__(self, run: Run | str | os.PathLike[str], *, seed: int = 0) -> None:
        self.run, self.seed = run, seed

    def fit(self, X: Any, y: Any = None) -> Self:
        """It learns nothing from the texts `X` or their labels `y`."""
        return self

    def transform(self, X: Any) -> np.ndarray:
        """A row for each text. `X` is a list or a column of texts, or a table of one column."""
        if getattr(X, "ndim", 1) == 2:
            if X.shape[1] != 1:
                raise InputError(f"Embedder takes one column of texts, and this has {X.shape[1]}.")
            X = np.asarray(X, dtype=object)[:, 0]
        return self._opened.embed(X, seed=self.seed)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The columns' names, from "z_0" on. `input_features` has no say in them."""
        size = self._opened.embed([]).shape[1]
        return np.array([f"z_{number}" for number in range(size)], dtype=object)

    def set_params(self, **params: Any) -> Self:
        self.__dict__.pop("_opened", None)
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_opened"}

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        """Cross-validation would otherwise copy the networks for each fold."""
        clone = type(self)(self.run, seed=self.seed)
        clone.__dict__.update(self.__dict__)
        return clone

    @cached_property
    def _opened(self) -> Run:
        return self.run if isinstance(self.run, Run) else load(self.run)
