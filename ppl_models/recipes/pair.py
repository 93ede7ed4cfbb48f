"""What every recipe does with a model and its guide before it trains them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyro.infer.autoguide import AutoGuide

from ppl_models.errors import InputError
from ppl_models.train.objective import checked_objective, choose_objective
from ppl_models.train.options import Training

_LOOKED_AT = 32  # documents, of which the check takes those with the most and fewest sentences


def require_pair(guide: Any, kl_names: Mapping[str, str]) -> None:
    if kl_names and guide is None:
        raise InputError(
            "This needs the model's guide. A run keeps a custom guide's weights but not its "
            "code: pass --guide FILE.py:Class, or load(path, guide=Class)."
        )
    if guide is not None and not kl_names:
        raise InputError("This model has no latents, so its guide is None.")
    if isinstance(guide, AutoGuide):
        raise InputError(
            "An autoguide knows one batch alone. Train it on that batch with Pyro's SVI, and "
            "score it with ppl.estimate."
        )


def objective_for(
    model: Any,
    guide: Any,
    documents: Sequence[Any],
    kl_names: Mapping[str, str],
    options: Training,
    given: Any,
) -> Any:
    """The Pyro ELBO to minimise, once the guide has passed `check_guide`."""
    if options.freeze_model and guide is None:
        raise InputError("This model has no guide, so with freeze_model nothing would train.")
    elbo = choose_objective(options, given, kl_names)
    if guide is None or options.skip_check:
        return elbo
    ordered = sorted(documents[:_LOOKED_AT], key=model.sentence_count)
    chosen = sorted({0, len(ordered) // 2, len(ordered) - 1})
    return checked_objective(model, guide, model.collate([ordered[i] for i in chosen]), elbo)
