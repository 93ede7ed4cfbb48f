"""BERT on SNLI, and the NoRBERTs that are made of it (section 5)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from study import Study, cell

import ppl_models as ppl
from ppl_models.cli.printing import markdown


class Preset(NamedTuple):
    layers: dict[str, dict[str, Any]]  # each model's name, and its arguments for `with_layer`
    gmvae: dict[str, Any]
    before: dict[str, Any]  # the budget before the layer goes in
    after: dict[str, Any]
    gmvae_training: dict[str, Any]
    tested: dict[str, int | None]  # sentences, for each masking
    top: Mapping[str, Any] = {}  # the settings in which Top differs


def deep(*layers: int) -> dict[str, dict[str, Any]]:
    """The baseline's layer only reads, so it is BERT with the same weights frozen as in 1-Deep."""
    each = {f"{layer}-Deep": {"layer": layer} for layer in layers}
    return {"BERT": {"layer": 1, "output": "read"}, **each, "Top": {"layer": "top"}}


MASKINGS = ("low", "disrupted", "medium", "high")
PRESETS = {
    "smoke": Preset(
        deep(1),
        {"hidden": 8, "components": 2},
        {"steps": 2},
        {"steps": 2},
        {"gmvae_steps": 2, "gmvae_documents": 50},
        dict.fromkeys(MASKINGS, 20),
    ),
    "cpu": Preset(
        deep(1),
        {},
        {"steps": 150, "batch_size": 16, "valid_size": 64, "valid_every": 1000},
        {"steps": 50, "batch_size": 16, "valid_size": 0},
        {"gmvae_steps": 200, "gmvae_documents": 1000},
        {"low": 1000, "disrupted": 500, "medium": 300, "high": 300},
    ),
    "paper": Preset(
        deep(1, 2, 3, 9, 11, 12),
        {"preset": "paper"},
        {"epochs": 8},
        {"epochs": 8},
        # 500 epochs over the 14 or so tokens of each of 50,000 sentences, 256 at a time.
        {"gmvae_steps": 1_400_000, "gmvae_documents": 50_000, "gmvae_learning_rate": 5e-5},
        dict.fromkeys(MASKINGS),
        {"epochs": 0.5, "gmvae_steps": 560_000, "gmvae_learning_rate": 1e-4},
    ),
}


def bert(study: Study, name: str, seed: int = 1) -> ppl.Run:
    """All go on from one fine-tuned BERT, with the same batches and masks."""
    preset = PRESETS[study.preset]
    layer = (preset.layers | {"BERT's head": {"layer": "top", "output": "read"}})[name]

    def build() -> Any:
        first = study.run(
            "BERT, step 1",
            lambda: ppl.NoRBERT(study.args.encoder, layer="none"),
            "snli",
            first_steps=0,
            **preset.before,
        )
        return first.model.with_layer(**preset.gmvae | layer)

    # Another seed, or they would see the batches of step 1 again.
    own = preset.after | preset.gmvae_training | (preset.top if layer["layer"] == "top" else {})
    own |= {"gmvae_steps": 0, "gmvae_documents": 16} if "output" in layer else {}
    return study.run(f"{name}, seed {seed}", build, "snli", seed=seed, first_steps=0, **own)


def scores(study: Study, masking: str, names: tuple[str, ...] = ()) -> dict[str, Any]:
    preset = PRESETS[study.preset]

    def score(name: str) -> Any:
        test = study.sentences("snli")[2][: preset.tested[masking]]
        return bert(study, name).evaluate(test, masking=masking)

    return {
        name: study.once(f"{name} {masking}", lambda name=name: score(name))
        for name in names or preset.layers
    }


def print_by_rate(study: Study, measure: str) -> None:
    by_rate = {masking: scores(study, masking) for masking in ("low", "medium", "high")}
    print(
        markdown(
            [measure, *by_rate],
            (
                [name, *(cell(each[name], each["BERT"], measure) for each in by_rate.values())]
                for name in by_rate["low"]
            ),
        )
    )
