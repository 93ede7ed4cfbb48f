"""What our objectives share: they are Pyro ELBO classes that keep the true ELBO's terms."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.poutine import Trace
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.terms import Terms, elbo_terms
from ppl_models.infer.traces import sample_sites


class Bound(TraceMeanField_ELBO):
    """After each loss, these hold that batch's values, one for each document:

    terms: `reconstruction`, `kl` by site, and `elbo`, all unweighted.
    objective: what was maximised. The loss is minus its sum.
    """

    terms: Terms | None = None
    objective: Tensor | None = None

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        traces = list(self._get_traces(model, guide, args, kwargs))
        drawn = [elbo_terms(*pair) for pair in traces]
        reconstruction = self._by_particle(each.reconstruction for each in drawn).mean(0)
        kl = {
            name: self._by_particle(each.kl[name] for each in drawn).mean(0) for name in drawn[0].kl
        }
        objective = self._objective(Terms(reconstruction, kl), traces)
        self.terms = Terms(reconstruction.detach(), {name: kl[name].detach() for name in kl})
        self.objective = objective.detach()
        return -objective.sum()

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return loss.item()

    def _objective(self, terms: Terms, traces: list[tuple[Trace, Trace]]) -> Tensor:
        raise NotImplementedError

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[Trace, Trace]:
        # Without the parent's warning on the order of sites: `elbo_terms` is right for any order.
        traces = Trace_ELBO._get_trace(self, model, guide, args, kwargs)
        if torch.is_grad_enabled():
            for name, site in sample_sites(traces[1]).items():
                if not site["fn"].has_rsample:
                    raise InputError(
                        f'The guide\'s site "{name}" has no rsample, which {type(self).__name__} '
                        "needs for its gradient. Use pyro.infer.Trace_ELBO."
                    )
        return traces

    def _by_particle(self, values: Iterable[Tensor]) -> Tensor:
        """One value for each pair of traces -> [particles, documents]."""
        if not self.vectorize_particles or self.num_particles == 1:
            return torch.stack(list(values))
        (value,) = values
        return value.reshape(self.num_particles, -1)
