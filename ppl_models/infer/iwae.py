"""The importance-weighted bound (Burda et al., 2016), taken for each document."""

import math
from typing import Any

from pyro.poutine import Trace
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.bound import Bound
from ppl_models.infer.terms import Terms
from ppl_models.infer.traces import sample_sites
from ppl_models.nets.cross_entropy import uneven_loss


class IWAE(Bound):
    """The sum over documents of log mean_k p(x, z_k) / q(z_k | x).

    Other arguments are those of Pyro's ELBO classes. For `terms` and `objective`, see `Bound`.
    """

    def __init__(self, num_particles: int = 4, **options: Any) -> None:
        if num_particles < 1:
            raise InputError(f"num_particles must be 1 or more, not {num_particles}.")
        defaults = {"vectorize_particles": True, "max_plate_nesting": 1}
        super().__init__(num_particles=num_particles, **defaults | options)

    @uneven_loss()
    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        return super().differentiable_loss(model, guide, *args, **kwargs)

    def _objective(self, terms: Terms, traces: list[tuple[Trace, Trace]]) -> Tensor:
        # A factor for subsampling multiplies each document's bound, and not its log-weights.
        scale = traces[0][0].nodes[traces[0][0].observation_nodes[-1]]["scale"]
        log_weights = self._by_particle(_total(p) - _total(q) for p, q in traces) / scale
        return scale * (log_weights.logsumexp(0) - math.log(self.num_particles))


def _total(trace: Trace) -> Any:
    return sum(site["log_prob"] for site in sample_sites(trace).values())
