"""HT-VAE: HT-HVAE without the link from z_{i-1} (eq. 13)."""

from ppl_models.models.ht_hvae import HTHVAE
from ppl_models.models.priors import IndependentTransition


class HTVAE(HTHVAE):
    """p(z_t) prod_i p(z_i | z_t) p(x_i | x_<i, z_1..i, z_t), with HTHVAE's arguments and sites."""

    kind = "ht-vae"
    default_transition = IndependentTransition
