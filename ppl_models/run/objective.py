"""The objective that `fit` minimises: the user's own, or one that the settings describe."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO

from ppl_models.errors import InputError, warn
from ppl_models.infer.check.guide import GuideReport
from ppl_models.infer.objectives import ELBO, IWAE, Bound
from ppl_models.train.config import KLTarget, SVIConfig

MakeObjective = Callable[..., Bound | None]  # takes Pyro's arguments on particles

_IWAE_PARTICLES = 4


def particles_for(config: SVIConfig) -> int:
    return config.particles or (_IWAE_PARTICLES if config.objective == "iwae" else 1)


def described_objective(
    config: SVIConfig, kl_names: Mapping[str, str], vectorized: bool, make: MakeObjective | None
) -> Bound:
    """`make` gives a model's own objective, or None for the usual one."""
    drawing: dict[str, Any] = {
        "num_particles": particles_for(config),
        "vectorize_particles": vectorized,
        "max_plate_nesting": 1,
    }
    if config.objective == "iwae":
        return IWAE(**drawing)
    if make is not None and (own := make(**drawing)) is not None:
        return own
    if config.objective != "elbo":
        raise InputError(f"This model's stages do not make the objective {config.objective}.")
    if isinstance(config, KLTarget) and config.rate is not None:
        return ELBO(rate=config.rate, **drawing)
    floors = {site: config.free_bits(name) for site, name in kl_names.items()}
    return ELBO(free_bits={site: floor for site, floor in floors.items() if floor}, **drawing)


def require_usable(given: object, config: SVIConfig, summed_out: list[str]) -> None:
    """Of the user's own objective. `summed_out` are the sites that the guide leaves out."""
    if not isinstance(given, pyro.infer.ELBO) or not hasattr(given, "differentiable_loss"):
        raise InputError(
            'An objective is a name, such as "elbo" or "iwae", or an instance of a Pyro ELBO '
            f"that has differentiable_loss, such as Trace_ELBO(). {given!r} is not."
        )
    if type(given).__name__.startswith("Jit"):
        raise InputError("A Jit objective takes tensors alone, not a batch. Leave out Jit.")
    if changed := config.changed_objective():
        raise InputError(f"An objective of your own takes the place of {changed[0]}.")
    if summed_out and not isinstance(given, Bound | TraceEnum_ELBO):
        raise InputError(
            f'{type(given).__name__} does not sum out the enumerated site "{summed_out[0]}". Use '
            "the default objective, or TraceEnum_ELBO()."
        )


def for_enumerating_guide(config: SVIConfig, site: str) -> TraceEnum_ELBO:
    """Only Pyro's own objective sums over a guide's discrete site."""
    if changed := config.changed_objective():
        raise InputError(
            f'The guide enumerates "{site}", which needs TraceEnum_ELBO, and that takes no '
            f"{changed[0]}. Leave it out, or have the model enumerate the site."
        )
    return TraceEnum_ELBO(strict_enumeration_warning=False)


def needs_rsample(given: object) -> bool:
    return given is None or isinstance(given, Bound | TraceMeanField_ELBO)


def safe_for(given: Any, report: GuideReport) -> Any:
    """Pyro's own closed form is wrong if the guide's sites depend on each other in reverse."""
    is_reversed = any(each.kind == "dependency" for each in report.warnings)
    if not is_reversed or not isinstance(given, TraceMeanField_ELBO) or isinstance(given, Bound):
        return given
    warn(f"Trace_ELBO takes the place of {type(given).__name__}.")
    return Trace_ELBO(given.num_particles, vectorize_particles=given.vectorize_particles)
