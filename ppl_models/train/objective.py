"""What a stage minimises, and the true ELBO beside it."""

import warnings
from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO, TraceTailAdaptive_ELBO
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.infer.bound import Bound
from ppl_models.infer.check import checked
from ppl_models.infer.components import ComponentELBO
from ppl_models.infer.elbo import ELBO
from ppl_models.infer.floors import FlooredELBO
from ppl_models.infer.iwae import IWAE
from ppl_models.infer.terms import Terms
from ppl_models.infer.traces import no_guide
from ppl_models.train.options import Training

_IWAE_PARTICLES = 4


class Objective(nn.Module):
    """The loss of a batch, as one module that holds every weight."""

    def __init__(self, model: nn.Module, guide: nn.Module | None, elbo: Any) -> None:
        super().__init__()
        self.model, self.guide, self.elbo = model, guide, elbo

    def forward(self, batch: Any) -> tuple[Tensor, Tensor, Terms]:
        """What to differentiate, the value to report for it, and the ELBO's terms."""
        guide = no_guide if self.guide is None else self.guide
        loss = self.elbo.differentiable_loss(self.model, guide, batch)
        true = self.elbo
        if not isinstance(true, Bound):  # Pyro's own keep no terms, so they take another pass
            true = ELBO()
            true.loss(self.model, guide, batch)
        assert true.terms is not None
        loss = torch.as_tensor(loss)
        has_value = not isinstance(self.elbo, TraceTailAdaptive_ELBO)  # it has a gradient alone
        return loss, loss.detach() if has_value else -true.terms.elbo.sum(), true.terms


def choose_objective(options: Training, given: Any, kl_names: Mapping[str, str]) -> Any:
    """`given` is the user's own, or None for the one that the options describe."""
    if not kl_names and (changed := options.changed_objective()):
        raise InputError(f"This model has no latents, so it has no {changed[0]}.")
    if given is not None:
        if not isinstance(given, pyro.infer.ELBO) or not hasattr(given, "differentiable_loss"):
            raise InputError(
                'An objective is "elbo", "iwae", "components", or an instance of a Pyro ELBO '
                f"that has differentiable_loss, such as Trace_ELBO(). {given!r} is not."
            )
        if type(given).__name__.startswith("Jit"):
            raise InputError("A Jit objective takes tensors alone, not a batch. Leave out Jit.")
        if changed := options.changed_objective():
            raise InputError(f"An objective of your own takes the place of {changed[0]}.")
        return given
    if options.objective == "iwae":
        return IWAE(options.particles or _IWAE_PARTICLES)
    particles = {"num_particles": options.particles or 1, "vectorize_particles": True}
    if options.objective == "components":
        return ComponentELBO(max_plate_nesting=1, **particles)
    levels = {"kl_global": options.free_bits_global, "kl_local": options.free_bits_local}
    floors = {site: levels[name] for site, name in kl_names.items() if name in levels}
    if floor := options.cycles_and_floor()[1]:
        return FlooredELBO(floor, 1.0, floors, max_plate_nesting=1, **particles)
    return ELBO(1.0, floors, max_plate_nesting=1, **particles)


def checked_objective(model: Any, guide: Any, batch: Any, elbo: Any) -> Any:
    """Check the guide, and return an objective that is right for it."""
    is_stock_closed_form = isinstance(elbo, TraceMeanField_ELBO) and not isinstance(elbo, Bound)
    needs_rsample = isinstance(elbo, TraceMeanField_ELBO)
    with pyro.get_param_store().scope():
        report = checked(model, guide, batch, allowed=() if needs_rsample else ["rsample"])
    if is_stock_closed_form and any(each.kind == "dependency" for each in report.warnings):
        warnings.warn(f"Trace_ELBO takes the place of {type(elbo).__name__}.", stacklevel=2)
        return Trace_ELBO(elbo.num_particles, vectorize_particles=elbo.vectorize_particles)
    return elbo
