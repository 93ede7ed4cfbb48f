"""The ELBO's terms, read off a model's trace and its guide's."""

from typing import Any, NamedTuple

from pyro.distributions.util import scale_and_mask, sum_rightmost
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import kl_divergence

from ppl_models.distributions.normal_form import as_normal
from ppl_models.errors import InputError

Guide = Any  # any callable of one batch


class Terms(NamedTuple):
    """Each of shape [..., documents]. The ELBO is reconstruction - sum(kl.values())."""

    reconstruction: Tensor
    kl: dict[str, Tensor]  # by site


def no_guide(batch: object) -> None:
    """The guide of a model with no latents."""


def sample_sites(trace: Trace) -> dict[str, dict[str, Any]]:
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def elbo_terms(model_trace: Trace, guide_trace: Trace) -> Terms:
    """Eq. 12 where it is known to hold, and log q - log p at the sampled values elsewhere.

    The traces are from Pyro's `get_importance_trace`, which has scored their sites.
    """
    model, guide = sample_sites(model_trace), sample_sites(guide_trace)
    latent = [name for name, site in model.items() if not site["is_observed"]]
    # A site's KL averages over that site with its parents in the model held fixed. That is wrong
    # if the guide draws a parent later, from that very site.
    in_order = latent == list(guide)
    kl = {}
    for name in latent:
        closed = _closed_kl(guide[name], model[name]) if in_order else None
        kl[name] = _log_q(name, guide) - model[name]["log_prob"] if closed is None else closed
    for name, site in guide.items():  # an autoguide draws "z_unconstrained", and makes z of it
        if name not in kl:
            owner = name.removesuffix("_unconstrained")
            kl[owner] = kl.get(owner, 0) + site["log_prob"]
    observed = [site["log_prob"] for site in model.values() if site["is_observed"]]
    return Terms(sum(observed[1:], observed[0]), kl)


def _log_q(name: str, guide: dict[str, dict[str, Any]]) -> Tensor:
    if name not in guide:
        raise InputError(f'The guide does not sample the model\'s site "{name}".')
    return guide[name]["log_prob"]


def _closed_kl(guide_site: dict[str, Any], model_site: dict[str, Any]) -> Tensor | None:
    value = guide_site["value"]
    q = as_normal(guide_site["fn"], value)
    p = None if q is None else as_normal(model_site["fn"], value)
    if q is None or p is None:
        return None
    kl = sum_rightmost(kl_divergence(q, p), len(model_site["fn"].event_shape))
    return scale_and_mask(kl, guide_site["scale"], guide_site["mask"])
