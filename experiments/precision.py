"""How far generation in bfloat16 is from float32, as a distance between next-token distributions.

    python experiments/precision.py RUN TEST

It runs on any CPU, since torch emulates bfloat16 where the hardware lacks it.
"""

import argparse

import torch

import ppl_models as ppl
from ppl_models.cli.printing import markdown
from ppl_models.infer.precision import computing_in


@torch.no_grad()
def distributions(run: ppl.Run, document: object, tokens: int, precision: torch.dtype) -> object:
    """[tokens, vocabulary], along a real text and under the plan of its first sentence."""
    decoder, batch, cache, found = run.model.decoder, run.model.collate([document]), None, []
    posterior = run.posterior([document])
    plan = run.model.planner(posterior.z_t.mean, posterior.z.mean[0][None])[:, 0]
    previous = [decoder.tokenizer.start, *batch.encodings[0].tokens[: tokens - 1].tolist()]
    with computing_in(precision, decoder):
        for token in previous:
            log_probs, cache = decoder.next_log_probs(torch.tensor([[token]]), plan, cache)
            found.append(log_probs[0].double())
    return torch.stack(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test")
    parser.add_argument("--documents", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=30)
    args = parser.parse_args()
    run, test = ppl.load(args.run, device="cpu"), ppl.Corpus.read(args.test)[: args.documents]
    exact, rounded = (
        torch.cat([distributions(run, document, args.tokens, precision) for document in test])
        for precision in (torch.float32, torch.bfloat16)
    )
    distances = {
        "total variation": (exact.exp() - rounded.exp()).abs().sum(1) / 2,
        "KL, in nats": (exact.exp() * (exact - rounded)).sum(1),
    }
    rows = ([name, f"{each.mean():.4f}", f"{each.max():.4f}"] for name, each in distances.items())
    print(markdown([f"over {len(exact)} tokens", "mean", "largest"], rows), end="")


if __name__ == "__main__":
    main()
