"""Recognise the distributions that can be drawn and scored one sentence at a time."""

from torch import Tensor
from torch.distributions import Distribution, Independent

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.padded import Padded


def by_sentence(distribution: Distribution, value: Tensor) -> Distribution | None:
    """Each sentence's distribution, given those before it in `value`; None if it has no such form.

    Its batch shape ends in [sentences], and its event shape is [dim]. It knows nothing of padding.
    """
    if type(distribution) is MarkovChain:
        distribution = distribution.conditionals(value)
    if type(distribution) is Padded:
        return distribution.base
    if isinstance(distribution, Independent):
        base = distribution.base_dist
        if len(base.event_shape) == 2:
            return by_sentence(base, value)
        return base if base.event_shape else Independent(base, 1)
    return None
