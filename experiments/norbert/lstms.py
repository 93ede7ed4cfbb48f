"""The seq2seq models, with and without a layer (section 6, and appendices C.2 and C.3)."""

from typing import Any, NamedTuple

from study import Study, print_examples, print_scores

import ppl_models as ppl


class Budget(NamedTuple):
    """`fit`'s settings before the layer, and from the layer on."""

    before: dict[str, Any]
    after: dict[str, Any]


class Preset(NamedTuple):
    model: dict[str, Any]
    plain: Budget
    attention: Budget
    tested: int | None


def papers(before: int, gmvae_steps: int, after: int, **more: Any) -> Budget:
    gmvae = {"gmvae_steps": gmvae_steps, "gmvae_documents": 29_000, **more}
    return Budget({"epochs": before}, {"epochs": after, **gmvae})


SMOKE = Budget({"steps": 2}, {"steps": 2, "gmvae_steps": 2, "gmvae_documents": 50})
BEFORE = {"batch_size": 32}
AFTER = {"batch_size": 32, "steps": 200, "gmvae_steps": 200, "gmvae_documents": 3000}
PRESETS = {
    "smoke": Preset({"lstm_width": 8, "hidden": 8, "components": 2}, SMOKE, SMOKE, 20),
    "cpu": Preset(
        {"lstm_width": 128},
        Budget(BEFORE | {"steps": 1400, "learning_rate": 4e-3}, AFTER),
        Budget(BEFORE | {"steps": 900}, AFTER),
        2000,
    ),
    # The GMVAEs' steps are 100 and 150 epochs of Multi30k's sentences and tokens.
    "paper": Preset(
        {"preset": "paper"},
        papers(120, 11_400, 20),
        papers(30, 240_000, 30, gmvae_learning_rate=1e-5),
        None,
    ),
}
NAMES = {"none": "baseline", "code": "GMVAE", "states": "option 1", "contexts": "option 2"}


def compare(study: Study, corpus: str, *layers: str) -> None:
    """The baseline has the same steps, batches, masks and frozen weights as the others."""
    preset, attention = PRESETS[study.preset], layers != ("code",)
    budget, masking = (preset.attention, "b2") if attention else (preset.plain, "b1")
    family = f"{'attention' if attention else 'seq2seq'} on {corpus}"
    both = {"first_steps": 0, "masking": masking}

    def new() -> Any:
        train = study.sentences(corpus)[0]
        return ppl.Seq2Seq(train, attention=attention, layer="none", **preset.model)

    def score(layer: str) -> Any:
        first = study.run(f"{family}, step 1", new, corpus, **both, **budget.before)
        settings = {"seed": 1, **both, **budget.after}
        placed = {"layer": layers[-1], "output": "read"} if layer == "none" else {"layer": layer}
        settings |= {"gmvae_steps": 0, "gmvae_documents": 50} if layer == "none" else {}
        run = study.run(
            f"{family}, {layer}", lambda: first.model.with_layer(**placed), corpus, **settings
        )
        return run.evaluate(study.sentences(corpus)[2][: preset.tested], masking=masking)

    scored = {
        NAMES[layer]: study.once(f"{family}, {layer}", lambda layer=layer: score(layer))
        for layer in ("none", *layers)
    }
    print_scores(scored, ["accuracy", "masked_accuracy", "bleu"])
    print_examples(scored)
