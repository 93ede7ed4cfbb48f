"""The ELBO, with beta and free bits."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.bound import Bound
from ppl_models.infer.terms import Terms

Beta = float | Callable[[int], float]


class ELBO(Bound):
    """reconstruction - sum over sites of beta * max(KL, free_bits), for each document.

    The KL is in closed form where that holds (eq. 12 and 13), and by Monte Carlo elsewhere.

    beta: a number, a function of `step`, or a dict of those by site. It may be set between steps.
    free_bits: the nats a document below which a site's KL is not pushed, or a dict by site.
    Other arguments are those of Pyro's ELBO classes.

    `step` counts the losses that were taken for a gradient, and `betas` holds the last one's
    weights. For `terms` and `objective`, see `Bound`.
    """

    def __init__(
        self,
        beta: Beta | Mapping[str, Beta] = 1.0,
        free_bits: float | Mapping[str, float] = 0.0,
        **options: Any,
    ) -> None:
        for name, given in (("beta", beta), ("free_bits", free_bits)):
            for each in given.values() if isinstance(given, Mapping) else [given]:
                if name == "free_bits" or not callable(each):
                    _checked(name, each)
        super().__init__(**options)
        self.beta, self.free_bits, self.step = beta, free_bits, 0
        self.betas: dict[str, float] = {}

    def peak(self, site: str) -> float:
        """The site's beta, or the one that its schedule leads to."""
        beta = self._beta(site)
        return getattr(beta, "peak", 1.0) if callable(beta) else beta

    def _objective(self, terms: Terms, traces: list[tuple[Trace, Trace]]) -> Tensor:
        floors = self.free_bits
        if not isinstance(floors, Mapping):
            floors = dict.fromkeys(terms.kl, floors)
        for name, given in (("beta", self.beta), ("free_bits", floors)):
            if isinstance(given, Mapping) and (unknown := given.keys() - terms.kl.keys()):
                raise InputError(f"{name} names {min(unknown)}, and the sites are {[*terms.kl]}.")
        objective, self.betas = terms.reconstruction, {}
        for site, kl in terms.kl.items():
            beta = self._beta(site)
            self.betas[site] = _checked("beta", beta(self.step) if callable(beta) else beta)
            # No floor at 0: a Monte Carlo KL can be negative, and cutting it off would bias it.
            floored = kl.clamp(min=floors[site]) if floors.get(site) else kl
            objective = objective - self.betas[site] * floored
        self.step += torch.is_grad_enabled()
        return objective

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
