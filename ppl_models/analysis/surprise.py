"""Sentence by sentence: how far each one's latent is from what the chain expected."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.analysis.contents import local_site
from ppl_models.analysis.sampling import (
    Mean,
    in_one_pass,
    kept_documents,
    latent_draws,
    numbered_log_probs,
    sentence_log_probs,
    studying,
)
from ppl_models.analysis.words import words_of
from ppl_models.data.corpus import sources_of
from ppl_models.errors import InputError
from ppl_models.infer.families import family_among
from ppl_models.infer.importance import log_mean
from ppl_models.infer.terms import TEXT, Draw
from ppl_models.infer.traces import run_sites
from ppl_models.run.latents import seeded_by
from ppl_models.run.run import Run
from ppl_models.run.views import Shown
from ppl_models.text.batch import Batch
from ppl_models.text.model import TextModel, word_table_of

_DRAWS = 128
_PLANS, _PRIOR_PLANS = 4, 64  # draws: from each posterior, and from the prior for all documents
_SHOWN, _SHOWN_SENTENCES = 3, 60  # documents from each end, and from the start of each


@dataclass(frozen=True, repr=False)
class Surprise(Shown):
    """sentences: each one's `row`, `position`, `text`, `surprise` and `cross_entropy`, in nats.

    surprise = E log q(z_i | ...) - log p(z_i | z_{i-1}, z_t), and cross_entropy its second term.
    The table's index is the document's place among those that were kept. A long document's
    sentences are numbered through all its pieces.
    """

    sentences: pd.DataFrame
    explained: np.ndarray  # for each document, the nats that its latents save in its words

    title = "Sentence by sentence"

    @property
    def coherence(self) -> pd.Series:
        """For each document, by row: what its latents explain less their surprise, by sentence.

        Without the first term, a text that says nothing would be the most coherent of all.
        """
        by_document = self.sentences.groupby(level=0)
        each = self.explained / by_document.size() - by_document.surprise.mean()
        return each.set_axis(by_document.row.first()).rename("coherence")

    def figures(self) -> dict[str, str]:
        each = self.sentences.groupby(level=0).surprise.mean()
        mean = Mean.of(each) if len(each) > 1 else f"{each.iloc[0]:.2f}"
        return {"surprise": f"{mean} nats a sentence, over {len(self.sentences):,}"}

    def shaded(self) -> list[tuple[int, list[tuple[str, float, float]], int]]:
        """The most and the least coherent documents.

        Each has its row, its first sentences with a shade from 0 to 1, and how many more follow.
        """
        order = self.coherence.reset_index(drop=True).sort_values(ascending=False).index
        low, high = self.sentences.surprise.quantile([0.1, 0.98])
        table = self.sentences.assign(
            shade=((self.sentences.surprise - low) / max(high - low, 1.0)).clip(0, 1)
        )
        documents = []
        for at in dict.fromkeys([*order[:_SHOWN], *order[-_SHOWN:]]):
            own = table.loc[[at]]
            sentences = list(zip(own.text, own.surprise, own.shade, strict=True))[:_SHOWN_SENTENCES]
            documents.append((own.row.iloc[0], sentences, len(own) - len(sentences)))
        return documents


def surprise(run: Run, texts: Any, *, seed: int = 0) -> Surprise:
    """How far each sentence's latent is from what the model's prior expected.

    No decoder runs, unless the model is one of text with no topic head.

    Args:
        run: Of a model with a site that has a vector for each sentence.
        texts: A corpus or strings.
        seed: Of the guide's draws.

    Returns:
        A table of `sentences`, and each document's `coherence`.

    Examples:
        >>> len(ppl.analysis.surprise(run, corpus[:3]).coherence)
        3
    """
    documents = kept_documents(run := in_one_pass(run), texts, least=1)
    documents = documents.take(sources_of(documents).order)
    found, is_text = [], isinstance(run.model, TextModel)
    posterior = run.posterior(documents, draws=1).whole()
    if not posterior.by_sentence:
        raise InputError("surprise takes a latent for each sentence or step, and there is none.")
    site = local_site(posterior)
    with studying(run, seed):
        for draws in latent_draws(run, documents, _DRAWS, seed):
            if (terms := _step_log_probs(draws, site)) is None:
                raise InputError(
                    f'surprise takes a "{site}" with a term for each sentence, as numbered sites, '
                    "a MarkovChain, a HiddenMarkovChain or a Padded have unless they depend on an "
                    f"enumerated site. {type(run.model).__name__} with {type(run.guide).__name__} "
                    "has none."
                )
            log_q, log_p = terms
            found.append(torch.stack([log_q - log_p, -log_p], -1))
        explained = [*_explained(run, documents, seed)] if is_text else [0.0] * len(documents)
    kl, cross_entropy = torch.cat(found).T.numpy()
    sentences = posterior.labels(site).assign(surprise=kl, cross_entropy=cross_entropy)
    return Surprise(sentences, sources_of(documents).total(explained))


def _step_log_probs(draws: list[Draw], site: str) -> Tensor | None:
    if site in draws[0].latents:
        return sentence_log_probs(draws, site)
    steps = [name for name in draws[0].latents if family_among([site], name) == site]
    return numbered_log_probs(draws, steps) if steps else None


def _explained(run: Run, documents: Any, seed: int) -> Iterator[float]:
    """How much likelier each document's latents make its words than the prior's do, in nats.

    By the topic head, each distinct word counts once, under the mean plan. A word must be one
    token, or be in another of the documents too, since gibberish is made of known pieces as well.
    """
    model, table = run.model, word_table_of(run.model)

    def likelihood(batch: Batch, is_own: bool) -> Any:
        given = model.posterior_draw(run.guide, batch) if is_own else None
        return run_sites(model, batch, given=given)[TEXT]["fn"]

    def log_tilts(batch: Batch, is_own: bool, draws: int) -> Tensor:
        """log p(row | plan) over its base rate. For the rates, Zipf's law stands in."""
        assert table is not None
        plans = [likelihood(batch, is_own).plans.flatten(0, -2) for _ in range(draws)]
        tilts = table.weight[: int(table.rows.max()) + 1] @ torch.cat(plans).mean(0)
        log_rates = -(torch.arange(len(tilts), device=tilts.device) + 2.0).log()
        return tilts - (log_rates.log_softmax(0) + tilts).logsumexp(0)

    if table is not None:
        some = (model.collate([each]) for each in islice(cycle(documents), _PRIOR_PLANS))
        usual = log_mean(torch.stack([log_tilts(batch, False, 1) for batch in some]))
    uses = Counter(word for text in {*documents.whole().texts} for word in {*words_of(text)})
    for document in documents:
        batch, words = model.collate([document]), sorted({*words_of(document.text)})
        with seeded_by(document, seed, model.device):
            if table is None:  # by the decoder
                own, other = (likelihood(batch, e).log_prob(batch.tokens) for e in (True, False))
                gain = own - other
            else:
                rows = table.rows[_tokens_of(model, words, uses)].unique()
                gain = (log_tilts(batch, True, _PLANS) - usual)[rows[rows > 0]].sum()
        yield gain.item()


def _tokens_of(model: TextModel, words: list[str], uses: Counter[str]) -> list[int]:
    backend = model.decoder.tokenizer.backend
    spelled = backend([f" {w}" for w in words], add_special_tokens=False).input_ids if words else []
    pairs = zip(words, spelled, strict=True)
    return [token for word, own in pairs if len(own) == 1 or uses[word] > 1 for token in own]
