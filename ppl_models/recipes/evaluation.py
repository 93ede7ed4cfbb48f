"""A text model's likelihood and perplexity on a corpus."""

import math
import sys
import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd

from ppl_models.data.corpus import Texts
from ppl_models.data.document import Document
from ppl_models.errors import InputError, counted
from ppl_models.infer.importance import importance_estimate
from ppl_models.infer.mode import in_mode
from ppl_models.infer.terms import Guide, no_guide
from ppl_models.metrics.intervals import Interval, perplexity_ratio
from ppl_models.models.text_model import TextModel
from ppl_models.recipes.options import Scoring
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.logs import progress_bar

_CHUNK_POSITIONS = 2048  # that the decoder takes at a time, over a chunk's particles
_SUMMED = ("tokens", "bytes", "log_likelihood", "elbo", "reconstruction", "kl_global", "kl_local")


@dataclass(frozen=True)
class Evaluation:
    """Sums over the documents, in nats. `per_document` has a row for each, in their order."""

    perplexity: float
    bits_per_byte: float
    documents: int
    skipped: int
    tokens: int
    bytes: int
    log_likelihood: float
    elbo: float
    reconstruction: float
    kl_global: float
    kl_local: float
    trained_on: int
    estimator: str
    particles: int
    seed: int
    per_document: pd.DataFrame = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Every figure but the table."""
        figures = asdict(replace(self, per_document=None))
        del figures["per_document"]
        return figures

    def against(self, other: "Evaluation") -> Interval:
        """This perplexity over `other`'s, with a paired 95% interval."""
        ours, theirs = self.per_document, other.per_document
        if not ours[["row", "tokens", "bytes"]].equals(theirs[["row", "tokens", "bytes"]]):
            raise InputError(
                "Perplexities compare only over the same documents and tokens, and these differ. "
                "Across tokenizers, compare bits_per_byte."
            )
        columns = (ours.log_likelihood, theirs.log_likelihood, ours.tokens)
        log_p, other_log_p, tokens = (column.to_numpy() for column in columns)
        return perplexity_ratio(log_p, other_log_p, tokens, self.seed % 2**63)


def evaluate(
    model: TextModel, guide: Guide | None, texts: Texts, kl_names: dict[str, str], scoring: Scoring
) -> Evaluation:
    corpus = model.keep(texts)
    trained_on = sum(document.digest in model.trained_on for document in corpus)
    if trained_on:
        warnings.warn(
            f"The run trained on {trained_on:,} of these {counted(len(corpus), 'document')}, "
            "so the perplexity is lower than it would be on new text.",
            stacklevel=4,
        )
    with in_mode(model, guide, training=False):
        shown = progress_bar(
            iterable=corpus, desc="scoring", unit="doc", disable=not scoring.progress
        )
        table = pd.DataFrame([_score(model, guide, each, kl_names, scoring) for each in shown])
    sums = {name: table[name].sum().item() for name in _SUMMED}
    return Evaluation(
        perplexity=math.exp(-sums["log_likelihood"] / sums["tokens"]),
        bits_per_byte=-sums["log_likelihood"] / sums["bytes"] / math.log(2),
        documents=len(corpus),
        skipped=len(corpus.skipped),
        trained_on=trained_on,
        per_document=table,
        **sums,
        **scoring.model_dump(exclude={"progress"}),
    )


def _score(
    model: TextModel,
    guide: Guide | None,
    document: Document,
    kl_names: dict[str, str],
    scoring: Scoring,
) -> dict[str, float]:
    """Alone and from its own seed: no padding, and no other document can change its score."""
    batch = model.collate([document])
    particles = scoring.particles if kl_names else 1  # with no latents, one pass is exact
    chunk = max(1, _CHUNK_POSITIONS // batch.tokens.shape[1])
    with seeded(derive_seed(scoring.seed, document.digest), model.device):
        estimate = importance_estimate(
            model, no_guide if guide is None else guide, batch, particles, chunk
        )
    log_likelihood, elbo = estimate.log_likelihood.item(), estimate.elbo.item()
    if not -elbo / batch.token_count < math.log(sys.float_info.max):
        raise FloatingPointError(
            f"The ELBO of the document in row {document.row} is {elbo:.3g}: the model has diverged."
        )
    return {
        "row": document.row,
        "sentences": batch.sentence_mask.shape[1],
        "tokens": batch.token_count,
        "bytes": len(document.text.encode()),
        "log_likelihood": log_likelihood,
        "elbo": elbo,
        "reconstruction": elbo + sum(kl.item() for kl in estimate.kl.values()),
        "kl_global": 0.0,
        "kl_local": 0.0,
        **{name: estimate.kl[site].item() for site, name in kl_names.items()},
        "perplexity": math.exp(-log_likelihood / batch.token_count),
    }
