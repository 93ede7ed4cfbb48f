"""The ELBO's terms, read off a model's trace and its guide's."""

from typing import NamedTuple

from pyro.distributions.util import scale_and_mask, sum_rightmost
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from ppl_models.distributions.normal_form import as_normal
from ppl_models.errors import InputError
from ppl_models.infer.traces import Site, Sites, latents_of, sample_sites


class Terms(NamedTuple):
    """Each of shape [..., documents], in nats, with no beta or free bits."""

    reconstruction: Tensor
    kl: dict[str, Tensor]  # by site

    @property
    def elbo(self) -> Tensor:
        return self.reconstruction - sum(self.kl.values())


def elbo_terms(model_trace: Trace, guide_trace: Trace) -> Terms:
    """Eq. 12 where it is known to hold, and log q - log p at the sampled values elsewhere.

    The traces are from Pyro's `get_importance_trace`, which has scored their sites.
    """
    model, guide = sample_sites(model_trace), sample_sites(guide_trace)
    latent = latents_of(model)
    closed = closed_forms(latent, guide)
    kl = {
        name: _closed_kl(*closed[name], guide[name])
        if name in closed
        else _log_q(name, guide) - site["log_prob"]
        for name, site in latent.items()
    }
    for name, site in guide.items():  # an autoguide draws "z_unconstrained", and makes z of it
        if name not in kl:
            owner = name.removesuffix("_unconstrained")
            kl[owner] = kl.get(owner, 0) + site["log_prob"]
    observed = [site["log_prob"] for site in model.values() if site["is_observed"]]
    return Terms(sum(observed[1:], observed[0]), kl)


def closed_forms(latent: Sites, guide: Sites) -> dict[str, tuple[Normal, Normal]]:
    """(q, p) for each of the model's latent sites whose KL is known to have a closed form."""
    # A site's KL averages over that site with its parents in the model held fixed. That is wrong
    # if the guide draws a parent later, from that very site.
    if list(latent) != list(guide):
        return {}
    pairs = {}
    for name, site in guide.items():
        q = as_normal(site["fn"], site["value"])
        p = None if q is None else as_normal(latent[name]["fn"], site["value"])
        if q is not None and p is not None:
            pairs[name] = (q, p)
    return pairs


def _log_q(name: str, guide: Sites) -> Tensor:
    if name not in guide:
        raise InputError(f'The guide does not sample the model\'s site "{name}".')
    return guide[name]["log_prob"]


def _closed_kl(q: Normal, p: Normal, site: Site) -> Tensor:
    kl = sum_rightmost(kl_divergence(q, p), len(site["fn"].event_shape))
    return scale_and_mask(kl, site["scale"], site["mask"])
