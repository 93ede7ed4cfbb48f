"""Sentence by sentence: how far each one's latent is from what the chain expected."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from ppl_models.analysis.sampling import (
    Mean,
    kept_documents,
    latent_draws,
    sentence_log_probs,
    studying,
)
from ppl_models.errors import InputError
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_DRAWS = 128
_SHOWN = 3  # documents from each end


@dataclass(frozen=True, repr=False)
class Surprise(Shown):
    """sentences: each one's `row`, `position`, `text`, `surprise` and `cross_entropy`, in nats.

    surprise = E log q(z_i | ...) - log p(z_i | z_{i-1}, z_t), and cross_entropy its second term.
    The table's index is the document's place among those that were kept.
    """

    sentences: pd.DataFrame

    title = "Sentence by sentence"

    @property
    def coherence(self) -> pd.Series:
        """For each document, by row: minus the mean surprise of its transitions, from z_0 on."""
        by_document = self.sentences.groupby(level=0)
        return (-by_document.surprise.mean()).set_axis(by_document.row.first()).rename("coherence")

    def figures(self) -> dict[str, str]:
        each = -self.coherence
        mean = Mean.of(each) if len(each) > 1 else f"{each.iloc[0]:.2f}"
        return {"surprise": f"{mean} nats a sentence, over {len(self.sentences):,}"}

    def shaded(self) -> dict[int, list[tuple[str, float, float]]]:
        """The most and the least coherent documents, with each sentence's shade from 0 to 1."""
        order = self.coherence.reset_index(drop=True).sort_values(ascending=False).index
        low, high = self.sentences.surprise.quantile([0.1, 0.98])
        table = self.sentences.assign(
            shade=((self.sentences.surprise - low) / max(high - low, 1.0)).clip(0, 1)
        )
        chosen = (table.loc[[at]] for at in dict.fromkeys([*order[:_SHOWN], *order[-_SHOWN:]]))
        return {
            own.row.iloc[0]: list(zip(own.text, own.surprise, own.shade, strict=True))
            for own in chosen
        }


def surprise(run: Run, texts: Any, *, seed: int = 0) -> Surprise:
    """How far each sentence's latent "z" is from what the model's prior expected. No decoder runs.

    Args:
        run: Of a model whose site "z" has a vector for each sentence.
        texts: A corpus or strings.
        seed: Of the guide's draws.

    Returns:
        A table of `sentences`, and each document's `coherence`.

    Example:
        >>> len(ppl.analysis.surprise(run, corpus[:3]).coherence)
        3
    """
    documents = kept_documents(run, texts, least=1)
    found = []
    with studying(run, seed):
        for draws in latent_draws(run, documents, _DRAWS, seed):
            terms = sentence_log_probs(draws, "z") if "z" in draws[0].guide else None
            if terms is None:
                raise InputError(
                    f'surprise takes a "z" with a term for each sentence, as a MarkovChain, '
                    f"HiddenMarkovChain or Padded has unless it depends on an enumerated site. "
                    f"{type(run.model).__name__} with "
                    f"{type(run.guide).__name__} has none."
                )
            log_q, log_p = terms
            found.append(torch.stack([log_q - log_p, -log_p], -1))
    kl, cross_entropy = torch.cat(found).T.numpy()
    labels = run.posterior(documents, draws=1).labels("z")
    return Surprise(labels.assign(surprise=kl, cross_entropy=cross_entropy))
