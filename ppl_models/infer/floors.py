"""Optimus's objective: the ELBO with a floor under the KL of each dimension."""

from typing import Any

from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import kl_divergence

from ppl_models.infer.elbo import ELBO
from ppl_models.infer.terms import Terms, closed_forms
from ppl_models.infer.traces import latents_of, sample_sites


class FlooredELBO(ELBO):
    """A site's KL counts as sum_d max(KL_d, floor), for sites that are vectors.

    A KL by Monte Carlo does not split by dimension, so there the floors add up to one for the site.
    """

    def __init__(self, floor: float, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.floor = floor

    def _objective(self, terms: Terms, traces: list[tuple[Trace, Trace]]) -> Tensor:
        sites = [(latents_of(sample_sites(p)), sample_sites(q)) for p, q in traces]
        closed = [closed_forms(*pair) for pair in sites]
        kl = dict(terms.kl)
        for name, site in sites[0][0].items():
            if name in closed[0]:
                by_dimension = (kl_divergence(*each[name]).clamp(min=self.floor) for each in closed)
                kl[name] = self._by_particle(each.sum(-1) for each in by_dimension).mean(0)
            else:
                kl[name] = kl[name].clamp(min=self.floor * site["fn"].event_shape.numel())
        return super()._objective(Terms(terms.reconstruction, kl), traces)
