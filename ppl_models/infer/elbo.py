"""The training objective."""

from collections.abc import Mapping
from typing import Any

from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.util import check_fully_reparametrized
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.terms import Terms, elbo_terms, sample_sites


class ELBO(TraceMeanField_ELBO):
    """reconstruction - beta * KL, with the chain's KL in closed form (eq. 12 and 13).

    Set `beta` between steps for a schedule; it may be 0, or a dict by site. After a step,
    `terms` has that step's `reconstruction` and the `kl` of each site, for each document, not
    weighted by beta. Other arguments are those of Pyro's ELBO classes.
    """

    def __init__(self, beta: float | Mapping[str, float] = 1.0, **options: Any) -> None:
        if not all(each >= 0 for each in (beta.values() if isinstance(beta, Mapping) else [beta])):
            raise InputError(f"beta must be 0 or more, not {beta}.")
        super().__init__(**options)
        self.beta = beta
        self.terms: Terms | None = None

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        # Without the parent's warning on the order of sites: `elbo_terms` is right for any order.
        return Trace_ELBO._get_trace(self, model, guide, args, kwargs)

    def _differentiable_loss_particle(
        self, model_trace: Trace, guide_trace: Trace
    ) -> tuple[float, Tensor]:
        for site in sample_sites(guide_trace).values():
            check_fully_reparametrized(site)
        reconstruction, kl = elbo_terms(model_trace, guide_trace)
        self.terms = Terms(reconstruction.detach(), {name: kl[name].detach() for name in kl})
        betas = self.beta if isinstance(self.beta, Mapping) else dict.fromkeys(kl, self.beta)
        if missing := kl.keys() - betas.keys():
            raise InputError(f"beta has no value for the site {', '.join(sorted(missing))}.")
        loss = sum(betas[name] * kl[name].sum() for name in kl) - reconstruction.sum()
        return loss.item(), loss
