"""What a frozen sentence encoder gives a guide, beside the default encoder, and what it costs.

    python experiments/frozen_encoder.py TRAIN TEST

Each pair takes the same steps of the first stage, and none with the decoder. The distance from the
posterior is therefore measured under the first stage's own likelihood, by importance sampling after
refinement, which makes it a lower bound.
"""

import argparse
import time

import numpy as np
import torch
from sklearn.metrics import normalized_mutual_info_score

import ppl_models as ppl
from ppl_models.analysis.sampling import Mean
from ppl_models.cli.printing import markdown


def row(args: argparse.Namespace, encoder: str, train: ppl.Corpus, test: ppl.Corpus) -> list[str]:
    torch.manual_seed(0)
    model = ppl.HTHVAE(args.decoder)
    guide, began = ppl.guides.TopDown(model, encoder=encoder), time.monotonic()
    frozen = {} if encoder == "evidence" else {"encoder_learning_rate": 0}
    run = ppl.fit(model, guide, train, topic_steps=args.steps, steps=0, valid_size=0, **frozen)
    seconds, steps = time.monotonic() - began, [record["seconds"] for record in run.history]
    labels = [each.fields[args.by] for each in test]
    clusters = ppl.analysis.topics(run, test, k=args.k).labels
    with model.count_likelihood(train, bigrams=True):
        own, refined = (
            run.evaluate(test[: args.scored], estimator="is", particles=16, refine=n).per_document
            for n in (0, args.refine)
        )
    return [
        encoder.rpartition("/")[2],
        f"{normalized_mutual_info_score(labels, clusters):.2f}",
        str(Mean.of(refined.log_likelihood - own.elbo)),
        f"{seconds:.0f}",
        f"{1000 * np.median(steps[len(steps) // 2 :]):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--by", default="category")
    parser.add_argument("--decoder", default="distilbert/distilgpt2")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--documents", type=int, default=1000, help="to train on")
    parser.add_argument("--tested", type=int, default=300, help="documents for the topics")
    parser.add_argument("--scored", type=int, default=6, help="documents for the distance")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--refine", type=int, default=30)
    parser.add_argument("-k", type=int, default=10)
    args = parser.parse_args()
    train = ppl.Corpus.read(args.train).sample(args.documents, 0)
    test = ppl.Corpus.read(args.test).sample(args.tested, 0)
    header = ["encoder", "NMI", "KL to the posterior", "seconds in all", "ms for a later step"]
    print(markdown(header, (row(args, e, train, test) for e in ("evidence", args.encoder))), end="")


if __name__ == "__main__":
    main()
