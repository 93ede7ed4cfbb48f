"""The NoRBERT paper's bound (eq. 4), which takes a closed-form KL to each component."""

from pyro.distributions import MixtureSameFamily
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import kl_divergence

from ppl_models.errors import InputError
from ppl_models.infer.bound import Bound
from ppl_models.infer.terms import Terms
from ppl_models.models.gmvae import responsibilities


class ComponentELBO(Bound):
    """For a GMVAE: reconstruction - KL(w) - E_y KL(q(z) || p(z | w, y)) - KL(p(y | w, z) || p(y)).

    In expectation it is at most the ELBO with y summed out. The arguments are those of Pyro's ELBO
    classes. For `terms` and `objective`, see `Bound`.
    """

    def _objective(self, terms: Terms, traces: list[tuple[Trace, Trace]]) -> Tensor:
        others = sum(kl for site, kl in terms.kl.items() if site != "z")
        in_place_of_z = self._by_particle(_by_component(*pair) for pair in traces).mean(0)
        return terms.reconstruction - others - in_place_of_z


def _by_component(model: Trace, guide: Trace) -> Tensor:
    prior = model.nodes["z"]["fn"] if "z" in model.nodes else None
    if not isinstance(prior, MixtureSameFamily):
        raise InputError("The objective components is for a GMVAE, whose z has a mixture prior.")
    site, components = guide.nodes["z"], prior.component_distribution
    q = site["fn"].expand([prior.mixture_distribution.logits.shape[-1], *site["fn"].batch_shape])
    first = type(components.base_dist)(
        components.mean.movedim(-2, 0), components.stddev.movedim(-2, 0)
    ).to_event(1)  # with the components as the leftmost dimension, as q now has them
    try:
        kl = kl_divergence(q, first).movedim(0, -1)
    except NotImplementedError:
        raise InputError("The objective components needs a guide whose z is Normal.") from None
    shares = responsibilities(prior, site["value"])
    log_ratio = (shares * shares.shape[-1]).clamp(min=1e-30).log()
    return site["scale"] * (shares * (kl + log_ratio)).sum(-1)
