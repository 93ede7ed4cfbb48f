"""A text model's likelihood and perplexity on a corpus."""

import math
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.pieces import first_pieces
from ppl_models.errors import counted
from ppl_models.infer.traces import Guide
from ppl_models.metrics.intervals import Interval, perplexity_error, perplexity_ratio
from ppl_models.models.text_model import TextModel
from ppl_models.recipes.comparable import estimator_conditions, hashed, require_comparable
from ppl_models.recipes.options import Scoring
from ppl_models.recipes.scores import Scores, score_groups, summed


@dataclass(frozen=True)
class Evaluation(Scores):
    """`perplexity_se` is the standard error over documents, or None if there is only one."""

    kl_global: float
    kl_local: float
    perplexity: float
    perplexity_se: float | None
    bits_per_byte: float
    skipped: int
    tokens: int
    bytes: int
    trained_on: int

    def against(self, other: "Evaluation") -> Interval:
        """This perplexity over `other`'s, with a paired 95% interval."""
        require_comparable(self, other)
        ours, theirs = _by_source(self.per_document), _by_source(other.per_document)
        columns = (ours.log_likelihood, theirs.log_likelihood, ours.tokens)
        log_p, other_log_p, tokens = (column.to_numpy() for column in columns)
        return perplexity_ratio(log_p, other_log_p, tokens, self.seed)

    def versus(self, other: "Evaluation") -> dict[str, Any]:
        ratio, *interval = self.against(other)
        return {
            "perplexity": other.perplexity,
            "ratio": ratio,
            "interval": interval,
            "trained_on": other.trained_on,
        }


def _by_source(table: pd.DataFrame) -> pd.DataFrame:
    """The pieces of a split document are not independent, so for a spread they count as one."""
    return table[["log_likelihood", "tokens"]].groupby(first_pieces(table.row)).sum()


def conditions(
    model: TextModel, corpus: Corpus, kl_names: dict[str, str], scoring: Scoring
) -> dict[str, Any]:
    tokenizer = model.decoder.tokenizer
    found = {
        "documents": hashed(corpus._digests.tobytes(), first_pieces(corpus._rows).tobytes()),
        "tokens": hashed(*(tokenizer.encoding(document).tokens.tobytes() for document in corpus)),
        "titles": model.conditional and hashed(*((d.title or "").encode() for d in corpus)),
    }
    return found | (estimator_conditions(scoring) if kl_names else {})  # otherwise it is exact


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
    sizes = pd.DataFrame(
        {
            "row": document.row,
            "sentences": model.sentence_count(document),
            "tokens": len(model.decoder.tokenizer.encoding(document).tokens) + 1,
            "bytes": len(document.text.encode()),
        }
        for document in corpus
    )
    # Each alone and from its own seed, so that no other document can change its score.
    groups = [(document.digest, corpus[at : at + 1]) for at, document in enumerate(corpus)]
    table = sizes.join(score_groups(model, guide, groups, kl_names, scoring))
    for name in ("kl_global", "kl_local"):
        table[name] = table.get(name, 0.0)
    worst = table[["elbo", "log_likelihood"]].min(axis=1, skipna=False)
    for each in table[~(-worst / table.tokens < math.log(sys.float_info.max))].itertuples():
        raise FloatingPointError(
            f"The ELBO of the document in row {each.row} is {each.elbo:.3g}: the model has "
            "diverged."
        )
    table["perplexity"] = np.exp(-table.log_likelihood / table.tokens)
    log_p, tokens, size = (
        table[name].sum().item() for name in ("log_likelihood", "tokens", "bytes")
    )
    whole = _by_source(table)
    return Evaluation(
        **summed(table, scoring, has_chain="z_t" in kl_names),
        perplexity=math.exp(-log_p / tokens),
        perplexity_se=perplexity_error(whole.log_likelihood.to_numpy(), whole.tokens.to_numpy()),
        bits_per_byte=-log_p / size / math.log(2),
        skipped=len(corpus.skipped),
        tokens=tokens,
        bytes=size,
        trained_on=trained_on,
        _conditions=conditions(model, corpus, kl_names, scoring),
    )
