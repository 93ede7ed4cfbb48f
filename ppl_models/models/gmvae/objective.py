"""The NoRBERT paper's bound (eq. 4), which takes a closed-form KL to each component."""

from typing import Any

from pyro.distributions import MixtureSameFamily
from torch import Tensor
from torch.distributions import kl_divergence

from ppl_models.errors import InputError
from ppl_models.infer.objectives import Bound
from ppl_models.infer.terms import Draw, Terms


class ComponentELBO(Bound):
    """For a GMVAE: reconstruction - KL(w) - E_y KL(q(z) || p(z | w, y)) - KL(p(y | w, z) || p(y)).

    In expectation it is at most the ELBO with y summed out. After each loss, `terms` and
    `objective` have a value for each vector.

    Args:
        num_particles, vectorize_particles, max_plate_nesting: As for `ELBO`.

    Examples:
        >>> pair = gmvae_run.model, gmvae_run.guide
        >>> loss = ppl.ComponentELBO().loss(*pair, gmvae_run.model.collate(vectors[:5]))
    """

    def _objective(self, model: Any, terms: Terms, draws: list[Draw]) -> Tensor:
        others = sum(kl for site, kl in terms.kl.items() if site != "z")
        in_place_of_z = self._by_particle(map(_by_component, draws)).mean(0)
        return terms.reconstruction - others - in_place_of_z


def _by_component(draw: Draw) -> Tensor:
    prior = draw.model["z"]["fn"] if "z" in draw.model else None
    if not isinstance(prior, MixtureSameFamily):
        raise InputError("The objective components is for a GMVAE, whose z has a mixture prior.")
    site, components = draw.guide["z"], prior.component_distribution
    q = site["fn"].expand([prior.mixture_distribution.logits.shape[-1], *site["fn"].batch_shape])
    first = type(components.base_dist)(
        components.mean.movedim(-2, 0), components.stddev.movedim(-2, 0)
    ).to_event(1)  # with the components as the leftmost dimension, as q now has them
    try:
        kl = kl_divergence(q, first).movedim(0, -1)
    except NotImplementedError:
        raise InputError("The objective components needs a guide whose z is Normal.") from None
    shares = components.log_prob(site["value"].unsqueeze(-2)).softmax(-1)  # eq. 3c
    log_ratio = (shares * shares.shape[-1]).clamp(min=1e-30).log()
    return site["scale"] * (shares * (kl + log_ratio)).sum(-1)


def components_if(objective: str, **particles: Any) -> ComponentELBO | None:
    """The paper's bound, if the setting `objective` asks for it."""
    return ComponentELBO(**particles) if objective == "components" else None
