"""Each default layer against a BERT that is frozen alike, over several seeds.

A baseline is the same model with a layer that only reads. Each seed has its own batches, masks and
test sentences. The intervals are paired, over the sentences of all seeds together.
"""

import berts
import numpy as np
import pandas as pd
from study import Study, signed

from ppl_models.cli.printing import markdown
from ppl_models.run.intervals import bootstrap

SIZES = {"smoke": (2, 10), "cpu": (3, 800), "paper": (5, 2000)}  # seeds, and sentences for each
BASELINES = {"1-Deep": "BERT", "Top": "BERT's head"}
MEASURES = {"masked tokens": ("masked_correct", "masked"), "all tokens": ("correct", "tokens")}


def counts(study: Study, name: str, seed: int) -> pd.DataFrame:
    size = SIZES[study.preset][1]

    def score() -> pd.DataFrame:
        test = study.sentences("snli")[2][(seed - 1) * size : seed * size]
        run = berts.bert(study, name, seed)
        return run.evaluate(test, masking="b1", seed=seed).per_document.assign(seed=seed)

    return study.once(f"{name}, seed {seed}, b1", score)


def rows(study: Study, name: str) -> list[list[str]]:
    seeds = range(1, SIZES[study.preset][0] + 1)
    ours, base = (pd.concat(counts(study, e, s) for s in seeds) for e in (name, BASELINES[name]))
    found = []
    for measure, (right, total) in MEASURES.items():
        gained, size = (ours[right] - base[right]).to_numpy(), ours[total].to_numpy()

        def gain(at: np.ndarray, gained: np.ndarray = gained, size: np.ndarray = size) -> float:
            return gained[at].sum() / size[at].sum()

        found.append(
            [
                *(name, measure),
                *(f"{100 * each[right].sum() / size.sum():.2f}" for each in (ours, base)),
                signed(bootstrap(gain, len(size), 0), 100),
                ", ".join(f"{100 * gain((ours.seed == s).to_numpy()):+.2f}" for s in seeds),
            ]
        )
    return found


if __name__ == "__main__":
    study = Study(__doc__)
    header = ["layer", "accuracy on", "with it, %", "frozen alike, %", "difference", "by seed"]
    print(markdown(header, (row for name in BASELINES for row in rows(study, name))))
