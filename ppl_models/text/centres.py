"""The latents that best stand for a document, to generate a text like it.

A posterior that holds a few dozen nats is wide, so a draw from it is mostly the prior's noise, and
reads as another document. Its mean has no noise, but is shorter than the latents that the decoder
has trained on. So the mean is stretched to the length of a draw.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ppl_models.distributions.support import REAL, support_of
from ppl_models.infer.check.sites import guide_takes_particles
from ppl_models.infer.traces import guide_moments, run_sites
from ppl_models.run.latents import draws_for
from ppl_models.text.batch import Batch

_MOST_STRETCH = 2.0  # or a text that says nothing would be given a subject


def centred_draws(model: Any, guide: Any, batches: Sequence[Batch]) -> Iterator[dict[str, Tensor]]:
    """For each batch of one document. Any latent but the code and the steps stays a draw."""
    vectorized = None
    for batch in batches:
        drawn = model.posterior_draw(guide, batch)
        priors = run_sites(model, batch, given=drawn)
        names = [
            name
            for name in (model.code_site, model.step_site)
            if name in drawn and support_of(priors[name]["fn"], drawn[name]) == REAL
        ]
        if model.code_site in names:
            if vectorized is None:
                vectorized = guide_takes_particles(guide, batch)
            moments = guide_moments(guide, batch, draws_for(len(batch.sentences[0])), vectorized)
            mean, scale = moments[model.code_site]
            stretch = (1 + scale.square().sum() / mean.square().sum().clamp(min=1e-12)).sqrt()
            drawn |= {name: stretch.clamp(max=_MOST_STRETCH) * moments[name].mean for name in names}
        yield drawn
