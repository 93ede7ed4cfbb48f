"""HT-HVAE: a global latent, a Markov chain of sentence latents, and a pretrained decoder.

Equation numbers are those of the HT-HVAE paper. base.py builds the parts that `forward` names.
"""

import pyro

from ppl_models.distributions.chain import MarkovChain
from ppl_models.models.ht_hvae.base import HTHVAEBase
from ppl_models.models.ht_hvae.priors import IndependentTransition
from ppl_models.text.batch import Batch


class HTHVAE(HTHVAEBase):
    """p(x, z_t, z) = p(z_t) prod_i p(z_i | z_{i-1}, z_t) p(x_i | x_<i, g_i)

    A subclass may rewrite `forward` from the same parts. Training, scoring, generation and the
    diagnostics all follow it.

    Examples:
        >>> small = ppl.HTHVAE("distilbert/distilgpt2", global_dim=16)
        >>> trace = pyro.poutine.trace(small).get_trace(small.collate(corpus[:2]))
        >>> trace.nodes["z_t"]["value"].shape
        torch.Size([2, 16])
    """

    def forward(self, batch: Batch) -> None:
        with pyro.plate("documents", len(batch)):
            # z_t ~ p(z_t), one for the document: [global_dim]
            z_t = pyro.sample("z_t", self.global_prior(batch))
            # z_i ~ p(z_i | z_{i-1}, z_t), eq. 18, one for each sentence: [sentences, local_dim]
            chain = MarkovChain(self.transition, self.z_0, z_t.unsqueeze(-2), batch.sentence_mask)
            z = pyro.sample("z", chain)
            # g_i = planner(z_t, z_1..i), eq. 19: [sentences, plan_dim]
            plans = self.planner(z_t, z)
            # x_i ~ p(x_i | x_<i, g_i), eq. 20, token by token
            pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)

    kind = "ht-hvae"


class HTVAE(HTHVAE):
    """p(z_t) prod_i p(z_i | z_t) p(x_i | x_<i, g_i): HT-HVAE with no link from z_{i-1} (eq. 13).

    Examples:
        >>> ppl.HTVAE("distilbert/distilgpt2").kind
        'ht-vae'
    """

    kind = "ht-vae"
    default_transition = IndependentTransition
