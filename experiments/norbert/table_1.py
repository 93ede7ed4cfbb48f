"""Table 1: accuracy with masked and with disrupted tokens, for the layer at each depth."""

import berts
from study import Study, print_scores

if __name__ == "__main__":
    study = Study(__doc__)
    for masking in ("low", "disrupted"):
        print_scores(berts.scores(study, masking), ["accuracy", "masked_accuracy"])
