"""How well a model reconstructs texts from their masked copies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from ppl_models import processes
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.vectors import Rows
from ppl_models.errors import counted
from ppl_models.infer.mode import in_mode
from ppl_models.models.gmvae.reconstruct import health
from ppl_models.models.norbert.batch import MaskedBatch, MaskedGroup, MaskingTokenizer
from ppl_models.models.norbert.config import MaskEvalConfig
from ppl_models.models.norbert.filling import rewrite
from ppl_models.models.norbert.imputer import Imputer
from ppl_models.models.norbert.metrics import bleu, bleu_counts, masked_bleu_counts, share
from ppl_models.progress import progress_bar
from ppl_models.run.comparable import require_comparable
from ppl_models.run.evaluate import conditions, warn_if_trained_on
from ppl_models.run.intervals import Interval, bootstrap
from ppl_models.run.scores import in_words
from ppl_models.seeding import derive_seed, seeded

_AT_ONCE = 64
_FOR_HEALTH = 512  # documents
_TEXTS = ["reference", "given", "written"]
_MEASURES = {"accuracy": share, "masked_accuracy": share, "bleu": bleu, "masked_bleu": bleu}
_LABELS = {
    "accuracy": ("accuracy", ".2%"),
    "masked_accuracy": ("on masked tokens", ".2%"),
    "bleu": ("BLEU", ".2f"),
    "masked_bleu": ("Masked BLEU", ".2f"),
}


@dataclass(frozen=True)
class ImputationScores:
    """Accuracies are from 0 to 1 and BLEU from 0 to 100. With no mask, the masked ones are None.

    `per_document` has a row of counts for each document, and `texts` its `reference`, what was
    `given` and what was `written`, as the tokenizer spells them. A long document's pieces are
    joined in both.
    """

    accuracy: float
    masked_accuracy: float | None
    bleu: float
    masked_bleu: float | None
    copy_accuracy: float  # of giving the input back
    explained_variance: float | None  # this and the next two are None without a layer
    components_in_use: int | None
    components: int | None
    documents: int
    skipped: int
    tokens: int
    masked: int
    trained_on: int
    masking: str
    seed: int
    per_document: pd.DataFrame = field(repr=False, compare=False)
    texts: pd.DataFrame = field(repr=False, compare=False)
    _counts: dict[str, np.ndarray] = field(repr=False, compare=False)
    conditions: dict[str, Any] = field(repr=False, compare=False)

    measures = "imputation"

    def to_dict(self) -> dict[str, Any]:
        """Every figure but the tables."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    def against(self, other: "ImputationScores") -> dict[str, Interval]:
        """Each measure less `other`'s, with a paired 95% interval."""
        require_comparable(self, other)

        def difference(name: str) -> Interval:
            measure, ours, theirs = _MEASURES[name], self._counts[name], other._counts[name]
            return bootstrap(
                lambda at: measure(ours[at]) - measure(theirs[at]), len(ours), self.seed
            )

        return {name: difference(name) for name in _MEASURES if getattr(self, name) is not None}

    def versus(self, other: "ImputationScores") -> dict[str, Any]:
        return {
            name: {"difference": difference, "interval": interval}
            for name, (difference, *interval) in self.against(other).items()
        }

    def rows(self, versus: Mapping[str, Any] | None = None) -> dict[str, str]:
        """The figures in words, by their labels."""
        rows = {}
        for name, (label, style) in _LABELS.items():
            value = getattr(self, name)
            rows[label] = "none: nothing was masked" if value is None else f"{value:{style}}"
            if other := (versus or {}).get(name):
                interval = in_words(other["interval"], f"+{style}")
                rows[label] += (
                    f", {other['difference']:+{style}} against the other run ({interval})"
                )
        rows["copying the input"] = f"{self.copy_accuracy:.2%} of all tokens"
        rows["documents"] = (
            f"{self.documents:,} ({self.tokens:,} tokens, {self.masked:,} masked by "
            f"{self.masking}), {self.skipped:,} skipped"
        )
        if self.components is not None:
            share = self.explained_variance
            explains = "" if share is None else f"explains {share:.1%} of the variance, and "
            rows["GMVAE"] = (
                f"{explains}uses {self.components_in_use} of "
                f"{counted(self.components, 'component')}"
            )
        return rows


def score_imputation(model: Imputer, texts: Texts, scoring: MaskEvalConfig) -> ImputationScores:
    corpus = model.keep(texts)
    settings = scoring.model_dump(exclude={"progress"})
    processes.require_alike(lambda: {**settings, "the data's hash": corpus.fingerprint[:16]})
    seen = warn_if_trained_on(model, corpus, "its accuracy is higher")
    order = sorted(range(len(corpus)), key=lambda i: len(model.tokenizer.tokens(corpus[i])))
    groups = [order[at : at + _AT_ONCE] for at in range(0, len(order), _AT_ONCE)]

    def score(group: list[int]) -> list[dict[str, Any]]:
        batch = model.collate(
            MaskedGroup([corpus[i] for i in group], scoring.masking, scoring.seed)
        )
        with seeded(derive_seed(scoring.seed, group[0]), model.device):
            written = rewrite(model, batch.inputs, batch.attention_mask)
        bar.update(len(group))
        return [_compare(model.tokenizer, batch, *each) for each in enumerate(written)]

    total = sum(map(len, groups[processes.own_share()]))
    with (
        in_mode(model, training=False),
        model.giving(scoring.output),
        seeded(scoring.seed, model.device),
        progress_bar(total=total, desc="scoring", unit="doc", disable=not scoring.progress) as bar,
    ):
        found = [row for rows in processes.shared_map(score, groups) for row in rows]
        about_layer = _layer_health(model, corpus, scoring)
    pieces, sources = pd.DataFrame([found[at] for at in np.argsort(order)]), corpus.sources
    table = sources.table(
        pieces.drop(columns=["bleu", "masked_bleu"]), **dict.fromkeys(_TEXTS, " ".join)
    )
    counts = {
        "accuracy": table[["correct", "tokens"]].to_numpy(),
        "masked_accuracy": table[["masked_correct", "masked"]].to_numpy(),
        **{name: sources.total(pieces[name].tolist()) for name in ("bleu", "masked_bleu")},
    }
    figures: dict[str, Any] = {name: of(counts[name]) for name, of in _MEASURES.items()}
    figures = {name: None if math.isnan(value) else value for name, value in figures.items()}
    return ImputationScores(
        **figures,
        copy_accuracy=share(table[["copied", "tokens"]].to_numpy()),
        **about_layer,
        documents=sources.count,
        skipped=len(corpus.skipped),
        tokens=int(table.tokens.sum()),
        masked=int(table.masked.sum()),
        trained_on=seen,
        masking=scoring.masking,
        seed=scoring.seed,
        per_document=table[["row", "tokens", "correct", "masked", "masked_correct"]],
        texts=table[_TEXTS],
        _counts=counts,
        conditions=conditions(model, None, corpus, scoring),
    )


def _compare(
    tokenizer: MaskingTokenizer, batch: MaskedBatch, row: int, written: list[int]
) -> dict[str, Any]:
    reference = tokenizer.tokens(batch.documents[row]).tolist()
    own = slice(len(tokenizer.before), len(tokenizer.before) + len(reference))
    given, masked = batch.inputs[row, own].tolist(), batch.masked[row, own].tolist()
    right = [ours == theirs for ours, theirs in zip(written, reference, strict=False)]
    texts = {"reference": reference, "given": given, "written": written}
    spelled = {name: tokenizer.decode(tokens) for name, tokens in texts.items()}
    # One word that is never written, where BLEU would see three.
    whole = spelled["reference"].replace(tokenizer.backend.unk_token or "UNKNOWN", "UNKNOWN")
    return {
        "row": batch.documents[row].row,
        "tokens": len(reference),
        "correct": sum(right),
        "masked": sum(masked),
        "masked_correct": sum(a and b for a, b in zip(right, masked, strict=False)),
        "copied": sum(a == b for a, b in zip(given, reference, strict=True)),
        "bleu": bleu_counts(spelled["written"], whole),
        "masked_bleu": masked_bleu_counts(written, reference, masked),
        **spelled,
    }


def _layer_health(model: Imputer, corpus: Corpus, scoring: MaskEvalConfig) -> dict[str, Any]:
    if model.layer is None or not model.has_active_layer:
        return dict.fromkeys(("explained_variance", "components_in_use", "components"))
    groups = model.masked_epoch(
        corpus.sample(_FOR_HEALTH, scoring.seed), _AT_ONCE // 4, scoring.masking, scoring.seed
    )
    seen: list[Rows] = []
    model.layer_inputs(map(model.collate, groups), seen.append)
    found = health(model.layer.model, model.layer.guide, seen)
    return {**found._asdict(), "components": model.layer.model.sizes.components}
