"""Reproduce a table or a figure of the NoRBERT paper."""

import berts
import fashion
import lstms
from study import Study, print_examples, print_scores


def accuracies(study: Study) -> None:
    for masking in ("low", "disrupted"):
        print_scores(berts.scores(study, masking), ["accuracy", "masked_accuracy"])


def rewritten(study: Study, least_words: int) -> None:
    print_examples(berts.scores(study, "low", ("BERT", "Top")), least_words)


def overfitted(study: Study) -> None:
    result, _ = fashion.pretrained(study)
    study.save("figure_3", fashion.plot({"pre-training": result}))
    print(f"The validation loss is lowest after epoch {result.curve.validation.idxmin()}.")


# What each shows, the function that makes it, and that function's further arguments.
RESULTS = {
    "table_1": ("accuracy with the layer at each depth", accuracies),
    "table_2": ("BLEU at three rates of masking", berts.print_by_rate, "bleu"),
    "table_3": ("Masked BLEU at those rates", berts.print_by_rate, "masked_bleu"),
    "table_4": ("sentences as BERT and Top NoRBERT rewrite them", rewritten, 1),
    "table_5": ("seq2seq on Multi30k", lstms.compare, "multi30k", "code"),
    "table_6": ("the same with attention", lstms.compare, "multi30k", "states", "contexts"),
    "table_7": ("seq2seq with attention on SNLI", lstms.compare, "snli", "contexts"),
    "table_8": ("long sentences as table 4", rewritten, 16),
    "figure_3": ("an MLP overfits Fashion-MNIST", overfitted),
    "figure_4": ("it goes on with a GMVAE", fashion.compare, "figure_4", list(fashion.GMVAES)),
    "figure_5": ("or with dropout", fashion.compare, "figure_5", ["dropout 0.1", "dropout 0.5"]),
}

if __name__ == "__main__":
    study = Study(__doc__, {name: about for name, (about, *_) in RESULTS.items()})
    _, make, *arguments = RESULTS[study.args.result]
    make(study, *arguments)
