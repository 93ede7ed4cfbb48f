"""How well a model reconstructs texts from their holes."""

import math
import warnings
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_models import processes
from ppl_models.data.corpus import Corpus, Texts
from ppl_models.data.document import blocks
from ppl_models.data.holes import Holes, HoleTokenizer
from ppl_models.data.rows import Rows
from ppl_models.errors import counted
from ppl_models.infer.mode import in_mode
from ppl_models.infer.reconstruct import health
from ppl_models.metrics.imputation import bleu, bleu_counts, masked_bleu_counts, share
from ppl_models.metrics.intervals import Interval, bootstrap
from ppl_models.recipes.comparable import hashed, require_comparable
from ppl_models.recipes.options import HoleScoring
from ppl_models.regularize.filling import rewrite
from ppl_models.regularize.imputer import Imputer
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.logs import progress_bar

_AT_ONCE = 64
_FOR_HEALTH = 512  # documents
_MEASURES = {"accuracy": share, "masked_accuracy": share, "bleu": bleu, "masked_bleu": bleu}


@dataclass(frozen=True)
class ImputationScores:
    """Accuracies are from 0 to 1 and BLEU from 0 to 100. With no hole, the masked ones are None.

    `per_document` has a row of counts for each document, and `texts` its `reference`, what was
    `given` and what was `written`, as the tokenizer spells them.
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
    _conditions: dict[str, Any] = field(repr=False, compare=False)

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


def conditions(model: Imputer, corpus: Corpus, scoring: HoleScoring) -> dict[str, Any]:
    """Two vocabularies will do, if they spell these texts in the same pieces."""
    tokenizer, cpu = model.tokenizer, torch.device("cpu")
    spelled = []
    for block in blocks(corpus):
        batch = tokenizer.punch(block, scoring.masking, scoring.seed, cpu)
        for document, inputs in zip(block, batch.inputs.tolist(), strict=True):
            tokens = tokenizer.tokens(document).tolist()
            given = inputs[len(tokenizer.before) :][: len(tokens)]
            spelled.append(repr((len(tokens), *map(tokenizer.decode, (tokens, given)))).encode())
    return {"documents": hashed(corpus._digests.tobytes()), "holes": hashed(*spelled)}


def evaluate(model: Imputer, texts: Texts, scoring: HoleScoring) -> ImputationScores:
    corpus = model.keep(texts)
    settings = scoring.model_dump(exclude={"progress"})
    processes.require_alike(lambda: {**settings, "the data's hash": corpus.fingerprint[:16]})
    if trained_on := sum(document.digest in model.trained_on for document in corpus):
        warnings.warn(
            f"The run trained on {trained_on:,} of these {counted(len(corpus), 'document')}, "
            "so the scores are higher than they would be on new text.",
            stacklevel=4,
        )
    order = sorted(range(len(corpus)), key=lambda i: len(model.tokenizer.tokens(corpus[i])))
    groups = [order[at : at + _AT_ONCE] for at in range(0, len(order), _AT_ONCE)]

    def score(group: list[int]) -> list[dict[str, Any]]:
        batch = model.collate(([corpus[i] for i in group], scoring.masking, scoring.seed))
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
    table = pd.DataFrame([found[at] for at in np.argsort(order)])
    counts = {
        "accuracy": table[["correct", "tokens"]].to_numpy(),
        "masked_accuracy": table[["masked_correct", "masked"]].to_numpy(),
        **{name: np.array(table[name].tolist()) for name in ("bleu", "masked_bleu")},
    }
    figures: dict[str, Any] = {name: of(counts[name]) for name, of in _MEASURES.items()}
    figures = {name: None if math.isnan(value) else value for name, value in figures.items()}
    return ImputationScores(
        **figures,
        copy_accuracy=share(table[["copied", "tokens"]].to_numpy()),
        **about_layer,
        documents=len(corpus),
        skipped=len(corpus.skipped),
        tokens=int(table.tokens.sum()),
        masked=int(table.masked.sum()),
        trained_on=trained_on,
        masking=scoring.masking,
        seed=scoring.seed,
        per_document=table[["row", "tokens", "correct", "masked", "masked_correct"]],
        texts=table[["reference", "given", "written"]],
        _counts=counts,
        _conditions=conditions(model, corpus, scoring),
    )


def _compare(
    tokenizer: HoleTokenizer, batch: Holes, row: int, written: list[int]
) -> dict[str, Any]:
    reference = tokenizer.tokens(batch.documents[row]).tolist()
    own = slice(len(tokenizer.before), len(tokenizer.before) + len(reference))
    given, holes = batch.inputs[row, own].tolist(), batch.holes[row, own].tolist()
    right = [ours == theirs for ours, theirs in zip(written, reference, strict=False)]
    texts = {"reference": reference, "given": given, "written": written}
    spelled = {name: tokenizer.decode(tokens) for name, tokens in texts.items()}
    # One word that is never written, where BLEU would see three.
    whole = spelled["reference"].replace(tokenizer.backend.unk_token or "UNKNOWN", "UNKNOWN")
    return {
        "row": batch.documents[row].row,
        "tokens": len(reference),
        "correct": sum(right),
        "masked": sum(holes),
        "masked_correct": sum(a and b for a, b in zip(right, holes, strict=False)),
        "copied": sum(a == b for a, b in zip(given, reference, strict=True)),
        "bleu": bleu_counts(spelled["written"], whole),
        "masked_bleu": masked_bleu_counts(written, reference, holes),
        **spelled,
    }


def _layer_health(model: Imputer, corpus: Corpus, scoring: HoleScoring) -> dict[str, Any]:
    if model.layer is None or not model.has_active_layer:
        return dict.fromkeys(("explained_variance", "components_in_use", "components"))
    groups = model.epoch(
        corpus.sample(_FOR_HEALTH, scoring.seed), _AT_ONCE // 4, scoring.masking, scoring.seed
    )
    seen: list[Rows] = []
    model.layer_inputs(map(model.collate, groups), seen.append)
    found = health(model.layer.model, model.layer.guide, seen)
    return {**found._asdict(), "components": model.layer.model.sizes.components}
