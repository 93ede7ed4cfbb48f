"""The ELBO and the importance-weighted bound, for each document.

`ELBO` is Pyro's `TraceMeanField_ELBO`, with what that lacks: a value for each document, beta and
free bits, the closed form of a chain, and a guard on the order of the sites. `SVI` takes both.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro.infer import TraceMeanField_ELBO
from pyro.infer.enum import get_importance_trace
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ppl_models.distributions.forms import PlannedLikelihood
from ppl_models.errors import InputError
from ppl_models.infer.mode import SelfRegistering, note_trained_on, register
from ppl_models.infer.precision import remembering
from ppl_models.infer.schedules import KLController, kl_targets
from ppl_models.infer.terms import Draw, Terms, log_probs
from ppl_models.infer.traces import (
    MOST_PLATES,
    Program,
    Site,
    enumerating,
    is_in,
    latents_of,
    sample_sites,
)
from ppl_models.protocol import named_sites_of

Beta = float | Callable[[int], float]


class Bound(pyro.infer.ELBO):
    """After each loss, these attributes hold that batch's values, one for each document.

    Attributes:
        terms: `reconstruction`, `kl` by site, and `elbo`, all unweighted.
        objective: What was maximised. The loss is minus its sum.
    """

    terms: Terms | None = None
    objective: Tensor | None = None

    def differentiable_loss(self, model: Program, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        with remembering():
            draws = [Draw.of(*traces) for traces in self._get_traces(model, guide, args, kwargs)]
        known = named_sites_of(model).union(self._named_sites())
        drawn = [each.terms(known) for each in draws]
        reconstruction = self._by_particle(each.reconstruction for each in drawn).mean(0)
        kl = {
            name: self._by_particle(each.kl[name] for each in drawn).mean(0) for name in drawn[0].kl
        }
        objective = self._objective(model, Terms(reconstruction, kl), draws)
        self.terms = Terms(reconstruction.detach(), {name: kl[name].detach() for name in kl})
        self.objective = objective.detach()
        return -objective.sum()

    def loss(self, model: Program, guide: Any, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Program, guide: Any, *args: Any, **kwargs: Any) -> float:
        """What `SVI.step` calls. It registers the modules' parameters, so that they train."""
        for each in (model, guide):
            if isinstance(each, nn.Module) and not isinstance(each, SelfRegistering):
                register(each)
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
            note_trained_on(
                model, (d for batch in args[:1] for d in getattr(batch, "documents", ()))
            )
        return loss.item()

    def _objective(self, model: Program, terms: Terms, draws: list[Draw]) -> Tensor:
        raise NotImplementedError

    def _named_sites(self) -> Collection[str]:
        """The sites and families that its settings name."""
        return ()

    def _get_trace(self, model: Program, guide: Any, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        """Pyro's traces. They need no warning on the order of sites, since `Draw` guards that."""
        traces = get_importance_trace("flat", MOST_PLATES, enumerating(model), guide, args, kwargs)
        for name, site in latents_of(sample_sites(traces[1])).items():
            if torch.is_grad_enabled() and not site["fn"].has_rsample:
                raise InputError(
                    f'The guide\'s site "{name}" has no rsample, which {type(self).__name__} '
                    "needs for its gradient. Use pyro.infer.Trace_ELBO, or have the model "
                    "enumerate the site."
                )
        return traces

    def _by_particle(self, values: Iterable[Tensor]) -> Tensor:
        """One value for each draw -> [particles, documents]."""
        if not self.vectorize_particles or self.num_particles == 1:
            return torch.stack(list(values))
        (value,) = values
        return value.reshape(self.num_particles, -1)


class ELBO(Bound, TraceMeanField_ELBO):
    """reconstruction - sum over sites of beta * max(KL, free_bits), for each document.

    It is a `TraceMeanField_ELBO`. A site's KL is in closed form if torch's `register_kl` has one
    and the guide samples its sites in the model's order.
    Otherwise it is by Monte Carlo. Sites that the model enumerates are
    summed out, and numbered sites such as z_1 and z_2 count as the one site z. After each loss,
    `terms` and `objective` have a value for each document, and `betas` has the weights that were
    used.

    Args:
        beta: A number, a function of the step, or a dict of those by site. It may be set between
            steps. The attribute `step` counts the losses that were taken for a gradient.
        free_bits: The nats a document below which a site's KL is not pushed, or a dict by site.
        rate: Hold the KL at this many nats a document, in all or by site, by adjusting beta after
            each step. It takes the place of `beta` and `free_bits`.
        num_particles: Draws for each document.
        vectorize_particles: Whether to draw them all at once, in an outer plate.
        max_plate_nesting: As in Pyro. It is found by one extra run if it is needed and not given.
        retain_graph: As in `torch.autograd.backward`.
        pyro_options: Any others of `pyro.infer.ELBO`.

    Examples:
        >>> elbo = ppl.ELBO(rate=10)
        >>> svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-4}), elbo)
        >>> loss = svi.step(batch)
        >>> len(elbo.terms.reconstruction) == len(batch)
        True
    """

    def __init__(
        self,
        beta: Beta | Mapping[str, Beta] = 1.0,
        free_bits: float | Mapping[str, float] = 0.0,
        *,
        rate: float | Mapping[str, float] | None = None,
        num_particles: int = 1,
        vectorize_particles: bool = False,
        max_plate_nesting: float = math.inf,
        retain_graph: bool | None = None,
        **pyro_options: Any,
    ) -> None:
        for name, given in (("beta", beta), ("free_bits", free_bits)):
            for each in given.values() if isinstance(given, Mapping) else [given]:
                if name == "free_bits" or not callable(each):
                    _checked(name, each)
        if rate is not None and (beta, free_bits) != (1.0, 0.0):
            raise InputError(
                "rate sets the weight on the KL by itself, so it takes no beta or free_bits."
            )
        for target in rate.values() if isinstance(rate, Mapping) else [rate]:
            if target is not None and not 0 < target < math.inf:
                raise InputError(f"rate must be a number above 0, not {target}.")
        super().__init__(
            num_particles,
            max_plate_nesting,
            vectorize_particles=vectorize_particles,
            retain_graph=retain_graph,
            **pyro_options,
        )
        self.beta, self.free_bits, self.rate, self.step = beta, free_bits, rate, 0
        self.betas: dict[str, float] = {}
        self.final_kl: Tensor | float = 0.0  # the last batch's, with floors and the peaks of beta
        self._controller: KLController | None = None
        self._counts_steps = True

    def end_step(self, kl: Mapping[str, float]) -> None:
        """Count one step, whose KL by site was this many nats a document."""
        self.step += 1
        if self._controller is not None:
            self._controller.observe(kl)

    @contextmanager
    def stepped_by_caller(self) -> Iterator[None]:
        """In this block a step may take several losses, and the caller calls `end_step`."""
        self._counts_steps = False
        try:
            yield
        finally:
            self._counts_steps = True

    def peak(self, site: str) -> float:
        """The site's beta, or the one that its schedule leads to."""
        if self.rate is not None:
            return 1.0
        beta = self._beta(site)
        return getattr(beta, "peak", 1.0) if callable(beta) else beta

    def controller(self, model: Program, sites: Iterable[str]) -> KLController | None:
        """What holds `rate`, if there is one."""
        if self._controller is None and isinstance(self.rate, Mapping):
            self._controller = KLController(self.rate)
        elif self._controller is None and isinstance(self.rate, int | float):
            self._controller = KLController(kl_targets(model, sites, self.rate))
        return self._controller

    def _objective(self, model: Program, terms: Terms, draws: list[Draw]) -> Tensor:
        floors = self.free_bits
        if not isinstance(floors, Mapping):
            floors = dict.fromkeys(terms.kl, floors)
        for name, given in (("rate", self.rate), ("beta", self.beta), ("free_bits", floors)):
            if isinstance(given, Mapping) and (unknown := given.keys() - terms.kl.keys()):
                raise InputError(f"{name} names {min(unknown)}, and the sites are {[*terms.kl]}.")
        if (controller := self.controller(model, terms.kl)) is not None:
            self.beta = dict.fromkeys(terms.kl, 1.0) | controller.betas()
        objective, self.betas, self.final_kl = terms.reconstruction, {}, 0.0
        for site, kl in terms.kl.items():
            beta = self._beta(site)
            self.betas[site] = _checked("beta", beta(self.step) if callable(beta) else beta)
            # No floor at 0: a Monte Carlo KL can be negative, and cutting it off would bias it.
            floored = kl.clamp(min=floors[site]) if floors.get(site) else kl
            objective = objective - self.betas[site] * floored
            self.final_kl = self.final_kl + self.peak(site) * floored.detach().sum()
        if self._counts_steps and torch.is_grad_enabled():
            held = terms.kl if controller is not None else {}  # reading a value waits for a GPU
            self.end_step({site: kl.mean().item() for site, kl in held.items()})
        return objective

    def _named_sites(self) -> Collection[str]:
        settings = (self.beta, self.free_bits, self.rate)
        return {name for each in settings if isinstance(each, Mapping) for name in each}

    def _beta(self, site: str) -> Beta:
        if not isinstance(self.beta, Mapping):
            return self.beta
        if site not in self.beta:
            raise InputError(f"beta has no value for the site {site}.")
        return self.beta[site]


def _checked(name: str, value: Beta) -> float:
    if callable(value) or not 0 <= value < math.inf:
        raise InputError(f"{name} must be a number of 0 or more, not {value}.")
    return float(value)


class IWAE(Bound):
    """The importance-weighted bound (Burda et al., 2016): log mean_k p(x, z_k) / q(z_k | x).

    It is taken for each document, and then summed. After each loss, `terms` and `objective` have a
    value for each document.

    Args:
        num_particles: Draws for each document.
        vectorize_particles: Whether to draw them all at once, in an outer plate.
        max_plate_nesting: As in Pyro. It is found by one extra run if it is not given.
        pyro_options: Any others of `pyro.infer.ELBO`.

    Examples:
        >>> bound = ppl.IWAE(num_particles=4)
        >>> loss = bound.loss(model, guide, batch)
        >>> len(bound.objective) == len(batch)
        True
    """

    def __init__(
        self,
        num_particles: int = 4,
        *,
        vectorize_particles: bool = True,
        max_plate_nesting: float = math.inf,
        **pyro_options: Any,
    ) -> None:
        if num_particles < 1:
            raise InputError(f"num_particles must be 1 or more, not {num_particles}.")
        super().__init__(
            num_particles,
            max_plate_nesting,
            vectorize_particles=vectorize_particles,
            **pyro_options,
        )

    def _get_trace(self, model: Program, guide: Any, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        return super()._get_trace(_UnevenlyWeighted()(model), guide, args, kwargs)

    def _objective(self, model: Program, terms: Terms, draws: list[Draw]) -> Tensor:
        first = draws[0]
        for name, site in latents_of(first.guide).items():
            if not is_in(first.plate, site):
                raise InputError(
                    f'IWAE weighs each document alone, and "{name}" is outside the plate '
                    f"{first.plate.name}. Use ELBO."
                )
        # A factor for subsampling multiplies each document's bound, and not its log-weights.
        scale = next(s for s in first.model.values() if is_in(first.plate, s))["scale"]
        each = (sum(log_probs(d.model).values()) - sum(d.log_q().values()) for d in draws)
        log_weights = self._by_particle(map(torch.as_tensor, each)) / scale
        return scale * (log_weights.logsumexp(0) - math.log(self.num_particles))


class _UnevenlyWeighted(Messenger):
    def _pyro_post_sample(self, site: Site) -> None:
        if isinstance(site["fn"], PlannedLikelihood):
            site["fn"].evenly_weighted = False
