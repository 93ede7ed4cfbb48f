"""Look for all of a posterior's mass, by tempering from the prior."""

from dataclasses import replace

import torch
from torch import Tensor

from ppl_models.infer.ais.coordinates import Coordinates
from ppl_models.infer.ais.effort import Effort
from ppl_models.infer.ais.gaussian import Gaussian, trust_in
from ppl_models.infer.ais.hamiltonian import State
from ppl_models.infer.ais.pilots import Survey, mixed, survey
from ppl_models.infer.ais.runs import standard_log_prob
from ppl_models.infer.traces import as_float64, latents_of

_LITTLE = 2.0  # nats


def search(coordinates: Coordinates, fit: Gaussian, effort: Effort) -> tuple[Gaussian, Survey]:
    """A Gaussian that covers all that pilots from the prior find, and the pilots' survey."""
    model, drawn = coordinates.model, coordinates.draws_from_prior(effort.pilots)
    prior = prior_gaussian(fit, drawn)
    observed = coordinates.sites.keys() - latents_of(coordinates.sites).keys()

    def path(u: Tensor) -> State:
        """From the prior to the posterior: the likelihood is raised to the power beta."""
        x = prior.colour(u)
        log_p, gradient = coordinates.with_gradient(model, x)
        if coordinates.has_standard_prior:
            log_prior, prior_gradient = standard_log_prob(x), -x
        else:
            log_prior, prior_gradient = coordinates.with_gradient(model, x, hide=observed)
        return State(
            u=u,
            start=log_prior,
            ratio=(log_p - log_prior).nan_to_num(-torch.inf, -torch.inf, -torch.inf),
            start_gradient=prior.pull_back(prior_gradient),
            ratio_gradient=prior.pull_back(gradient - prior_gradient),
        )

    state = path(prior.whiten(drawn))
    if not coordinates.has_standard_prior:  # torch's samplers pile a sparse latent up at its edge
        state, _ = mixed(path, state, torch.zeros_like(state.ratio[0]), 3 * effort.moves)
    found = survey(path, state, effort)
    # Pilots whose kernel is fitted to themselves overrate the mass, by up to this at each leg.
    excess = trust_in(effort.pilots, coordinates.size) * coordinates.size / effort.pilots
    cover, is_new = _covering(fit, prior.colour(found.end.u))
    # If they end where the fit is, then any more mass than its chains find is only their noise.
    log_mass = (found.log_mass - excess * len(found.kernels)).where(is_new.cpu(), -torch.inf)
    return cover, found._replace(log_mass=log_mass)


def prior_gaussian(fit: Gaussian, drawn: Tensor) -> Gaussian:
    """With the moments of these draws from the prior, along each of the fit's axes."""
    scales = torch.einsum("pnd,nda->pna", drawn, fit.basis).std(0).clamp(min=1e-6)
    return Gaussian(drawn.mean(0), fit.basis, torch.diag_embed(scales))


def _covering(fit: Gaussian, x: Tensor) -> tuple[Gaussian, Tensor]:
    """One with the moments of x, and for each document whether that differs from the fit."""
    u = fit.whiten(x)
    rows = as_float64((u - u.mean(0)).transpose(0, 1) @ fit.basis)  # [documents, draws, axes]
    _, draws, axes = rows.shape
    trust = trust_in(draws, axes)
    values, vectors = torch.linalg.eigh(rows.mT @ rows / draws)
    scales = (trust * values.clamp(min=0) + (1 - trust)).sqrt()
    cover = replace(fit, mean=x.mean(0), root=fit.root @ (vectors * scales[:, None]).to(fit.root))
    # Draws of the fit itself would differ from it by chance, by a part of this KL.
    is_new = (fit.kl_of(cover) > min(axes * (axes + 3) / draws, _LITTLE)).to(x.device)
    mean = cover.mean.where(is_new[:, None], fit.mean)
    return replace(fit, mean=mean, root=cover.root.where(is_new[:, None, None], fit.root)), is_new
