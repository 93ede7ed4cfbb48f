"""A run as a scikit-learn transformer."""

import copy
import os
from functools import cache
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
        self._load = cache(load)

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.no_validation = True  # the input is no matrix of features
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.input_tags.allow_nan = True  # a missing text gets the prior's mean
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        """A clone shares the networks, which would otherwise be copied or loaded for each fold."""
        without_run = copy.copy(self).set_params(run=None)
        clone = BaseEstimator.__sklearn_clone__(without_run)
        clone.run, clone._load = self.run, self._load
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_load"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._load = cache(load)

    @property
    def _opened(self) -> Run:
        return self.run if isinstance(self.run, Run) else self._load(os.fspath(self.run))
