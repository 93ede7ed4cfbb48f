"""Start the head that ends sentences. By gradient steps it takes a hundred or more to learn."""

from typing import Any

import torch
from torch import Tensor

from ppl_models.data.corpus import Corpus
from ppl_models.infer.mode import evaluating
from ppl_models.infer.terms import TEXT
from ppl_models.infer.traces import run_sites
from ppl_models.text.batch import Batch, pad
from ppl_models.text.decoders.base import Given

_DOCUMENTS = 16
_INVERSE_PENALTY = 0.1


@torch.no_grad()
def start_sentence_ends(model: Any, kept: Corpus, seed: int) -> None:
    """Fit the marker's logit to the decoder's states for a few documents, by logistic regression.

    The plans are from the prior, so that the head learns to look past them.
    """
    from sklearn.linear_model import LogisticRegression  # slow to import, and seldom needed

    batches = [model.collate([each]) for each in kept.sample(_DOCUMENTS, seed)]
    is_end = torch.cat([batch.tokens[0].cpu() for batch in batches]) == model.decoder.marker
    with evaluating(model, None, seed):
        if not (is_end.any() and model.has_stand_in(batches[0])):
            return
        states = torch.cat([_states(model, batch).cpu() for batch in batches]).double()
    # A few dimensions of a state are a hundred times the others.
    mean, scale = states.mean(0), states.std(0).clamp(min=1e-6)
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
    regression.fit(((states - mean) / scale).numpy(), is_end.numpy())
    weight = torch.from_numpy(regression.coef_) / scale
    head = model.decoder.planning.marker_logit
    head.weight.copy_(weight)
    head.bias.copy_(torch.from_numpy(regression.intercept_) - weight @ mean)


def _states(model: Any, batch: Batch) -> Tensor:
    """What the marker's head reads at each position of one document: [positions, width]."""
    decoder, likelihood = model.decoder, run_sites(model, batch)[TEXT]["fn"]
    plan = decoder.bounded(decoder.by_token(likelihood.plans, batch.tokens))
    states = decoder.states(batch.tokens, plan, Given(*pad(likelihood.prompts, batch.device)))
    return decoder.with_plan(states, plan, batch.tokens)[0][0]
