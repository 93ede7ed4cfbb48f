"""Two scores compare only if they were taken under the same conditions."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ppl_models.errors import InputError, warn

_DIFFERENCES = {
    "vectors": "Likelihoods compare only over the same vectors, and these differ.",
    "documents": "Scores compare only over the same documents, and these differ. If the two models "
    "split or skip different ones, score what both of them keep.",
    "tokens": "Perplexities compare only over the same documents and tokens, and the two runs have "
    "different tokenizers. Score each alone, and compare bits_per_byte.",
    "masks": "Scores compare only over the same tokens and masks, and these differ. The runs need "
    "the same tokenizer, masking and seed.",
    "given": "One model's text is conditional on an observed site that the other's is not, which "
    "makes it easier to predict. Compare models that are given the same.",
    "fields": "One run is given covariates that the other is not, which makes its texts easier to "
    "predict. Compare runs that have the same covariates.",
    "titles": "One run is given titles that the other is not, and a title makes its text easier to "
    "predict. Compare runs that both take titles, or that both do not.",
}


_DIFFERENCES["token counts"] = _DIFFERENCES["tokens"]


def hashed(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()


def require_comparable(scores: Any, other: Any) -> None:
    if getattr(other, "measures", None) != scores.measures:
        raise InputError(
            f"against takes another result of evaluate, for a model with the same measures. "
            f"This measures {scores.measures}, and the other is "
            f"{getattr(other, 'measures', other)}."
        )
    require_same_conditions(scores.conditions, other.conditions)


def require_same_conditions(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """An exact likelihood has no estimator, and so compares with any estimate."""
    for name in ours:
        if theirs.get(name, ours[name]) != ours[name]:
            raise InputError(
                _DIFFERENCES.get(name)
                or f"One score has {name} = {ours[name]}, and the other {theirs[name]}. How far "
                "an estimate falls short depends on that, so score both in the same way."
            )


@contextmanager
def about_the_other_run(name: object) -> Iterator[None]:
    """Warnings in this block say that they are not about the run that is being studied."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for each in caught:
        message, subject = str(each.message), f"The other run, {name},"
        if message.startswith("The run "):
            message = message.replace("The run", subject, 1)
        else:
            message = f"{subject} has this warning: {message}"
        warn(message, each.category)
